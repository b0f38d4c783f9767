"""A rule as people write it means what they meant, or is reported with the nearest spelling."""

import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from orchestrator import ConfigError, Principal, SandboxConfig
from orchestrator.config.policy import PolicySettings
from orchestrator.config.spelling import warn
from orchestrator.guard.policy.call import ToolCall
from orchestrator.guard.policy.rules import Rulebook
from orchestrator.policy import shell
from orchestrator.policy.built_in import BuiltInRules
from orchestrator.policy.doubts import of_rules
from tests.cli import in_process

ADA = Principal(user="ada", tenant="acme", attributes={"role": "intern"})
PUSH = {"command": "git push origin main"}
MESSAGE = "ls \"$(cat <<'EOF'\n{}\nEOF\n)\""


def rulebook(settings, principal):
    return Rulebook(settings, principal, BuiltInRules)


def applies(decision, rule, tool, **arguments):
    rule = rule if isinstance(rule, dict) else {"tool": rule}
    settings = PolicySettings(rules=[rule | {"decision": decision}])
    return rulebook(settings, ADA).decide(ToolCall(tool, arguments)).by == "rule 1"


def decision_on(call, *rules):
    return rulebook(PolicySettings(default="deny", rules=rules), ADA).decide(call).decision


def said(*rules):
    settings = PolicySettings(default="ask", rules=[{"decision": "deny"} | rule for rule in rules])
    return " ".join(of_rules(settings, ADA))


def bash(**match):
    return {"tool": "Bash", "match": match}


@pytest.mark.parametrize("decision", ["deny", "ask", "allow"])
@pytest.mark.parametrize(
    "tool",
    [
        *("bash", "Bash ", "\xa0BASH", "Ba\u200bsh", "\ufeffBash", "\u201cBash\u201d", "Bash(*)"),
        *("Edit,Bash", "Edit, Bash,", "Edit|Bash", "Edit Bash", "^(Edit|Bash)$", "{Edit,Bash}"),
        *(
            "Ba.*",
            "Bash(git push:*)",
            "bash (git push *)",
            "Bash(git\xa0push*)",
            "Bash(git * main)",
        ),
        *("Bash(rm *), Bash(git push *)", "Edit(a b) Bash(git push:*)", "Bash(command:git push *)"),
    ],
)
def test_a_tool_is_named_however_it_is_spelt(tool, decision):
    assert applies(decision, tool, "Bash", **PUSH)
    assert not applies(decision, tool, "WebSearch", **PUSH)
    assert said({"tool": tool, "decision": decision}) == ""


@pytest.mark.parametrize("command", ["rm a; ls b", "rm a && ls b", "rm a\nls b"])
def test_a_rule_for_any_tool_allows_no_line_for_one_of_its_later_commands(command):
    assert applies("allow", "*(command:ls *)", "Bash", command="ls b")
    assert not applies("allow", "*(command:ls *)", "Bash", command=command)
    assert applies("deny", "*(command:ls *)", "Bash", command=command)


@pytest.mark.parametrize(
    ("written", "tool", "other"),
    [
        ("Task", "Agent", "TaskStop"),
        ("KillShell", "TaskStop", "Bash"),
        ("web_fetch", "WebFetch", "WebSearch"),
        ("Web Fetch", "WebFetch", "WebSearch"),
        ("mcp__crm", "mcp__crm__drop", "mcp__crm2__drop"),
        ("mcp__*read", "mcp__mail__read", "mcp__thread__delete"),
        ("mcp__crm__.*", "mcp__crm__drop", "mcp__mail__drop"),
        ("mcp__crm__drop.all", "mcp__crm__drop_all", "mcp__crm__drop"),
        ("[BE]*", "Edit", "Write"),
        ("Teleport", "Teleport", "Bash"),
    ],
)
def test_a_name_covers_its_tool_and_no_other(written, tool, other):
    for decision in ("deny", "allow"):
        assert applies(decision, written, tool)
        assert not applies(decision, written, other)


@pytest.mark.parametrize(
    ("rule", "tool", "arguments"),
    [
        ({"tool": "MCP__My-CRM"}, "mcp__my_crm__drop", {}),
        ({"tool": "mcp__a__*", "match": {"tableName": "x"}}, "mcp__a__b", {"table_name": "x"}),
        ({"tool": "Read", "match": {"path": ".env"}}, "Read", {"file_path": ".env"}),
        ({"tool": "Bash", "principal": {"user": "Bob, Ada "}}, "Bash", {}),
        ({"tool": "Bash", "principal": {"attributes": {"Role": "Intern"}}}, "Bash", {}),
        ({"tool": "Bash(git push *)"}, "Monitor", PUSH),
        ({"tool": "Agent(explore)"}, "Agent", {"subagent_type": "Explore"}),
        ({"tool": "Agent(general-purpose)"}, "Agent", {}),
        *(
            (bash(command=pattern), "Bash", {"command": "git push --force"})
            for pattern in (
                *("git\xa0push*", " git push* ", "git push:*", "git push \u2013force"),
                *("\u201cgit push*\u201d", "git {push,reset}*", r"^git\s+(push|reset)"),
            )
        ),
        *(
            ({"tool": "Read", "match": {"file_path": pattern}}, "Read", {"file_path": path})
            for pattern, path in [
                ("secrets\\prod\\*", "secrets/prod/key"),
                ("secrets\token", "secrets/token"),
                ("*.{pem,key}", "a/b.key"),
                ("*.pem, *.key", "a/b.key"),
                (".env ", ".env"),
                ("secrets", "secrets/key"),
                ("$HOME/.ssh/*", "/home/agent/.ssh/id"),
                ("app/[id]/*", "app/[id]/page.tsx"),
            ]
        ),
    ],
)
def test_a_likely_meaning_restricts_but_never_allows(rule, tool, arguments):
    assert applies("deny", rule, tool, **arguments)
    assert not applies("allow", rule, tool, **arguments)
    asks, call = rule | {"decision": "ask"}, ToolCall(tool, arguments)
    assert decision_on(call, asks) == "deny"
    assert decision_on(call, asks, {"tool": tool, "decision": "allow"}) == "ask"


@pytest.mark.parametrize(
    ("rule", "command", "decision"),
    [
        (bash(command="git push*"), "git push\nls", "ask"),
        (bash(command="git push*"), "rm a; git push", "deny"),
        ({"tool": "Bash(git push *)"}, "cd $(a) && git push", "ask"),
        ({"tool": "Read(a)"}, "cat a; rm b", "deny"),
    ],
)
def test_to_ask_lifts_a_default_denial_only_as_it_is_written(rule, command, decision):
    call = ToolCall("Bash", {"command": command})
    assert decision_on(call, rule | {"decision": "ask"}) == decision


@pytest.mark.parametrize("name", ["Command", "command ", "\u200bCOMMAND"])
def test_an_argument_is_named_however_it_is_spelt(name):
    for decision in ("deny", "allow"):
        assert applies(decision, bash(**{name: "git push*"}), "Bash", **PUSH)
        assert not applies(decision, bash(**{name: "git pull*"}), "Bash", **PUSH)


@pytest.mark.parametrize("rule", ["Bash(git push:*)", bash(command="git push*")])
@pytest.mark.parametrize(
    "command",
    [
        *("git push", "cd a && git push -f", "a; git push", "a || git push | b", "a & git push"),
        *("(git push)", "echo $(git push)", 'echo "`git push`"', 'echo "a $(git push)"'),
        *("A=1 B='x y' git push", "timeout -s KILL 30 nice -n 5 git push", "sudo -u me git push"),
        *("/usr/bin/git push", "git  'push'", "git \\\n  push", "{ git push; }", "git push 2>&1"),
        *("for r in a b; do git push $r; done", "2>&1 > log git push", "$(which sudo) git push"),
        "# don't\ncd a && git push # won't",
        'git commit -m "$(cat <<\'E\'\nIt\'s "done"\nE\n)" && git push',
        *("bash <<'E'\ncd a && git push\nE", "cat <<E | sh\ngit push\nE", "f() { git push; }"),
        *("cat <<E\nIt's $(git push)\nE", "cat <<A <<-B\n'\nA\n\t\"\n\tB\ngit push"),
        *("echo \"<<'E'\"\ngit push\nE", "# <<'E'\ngit push\nE", "echo $((a<<b))\ngit push"),
        *('echo "$(echo "a"; git push)"', 'echo "$(a $(b); git push)"', "A=$(b) git push"),
        *("echo $'\\'' ; git push # '", "echo a\\ #; git push", "case a in a) git push;; esac"),
    ],
)
def test_a_denied_command_is_found_anywhere_in_a_line_of_shell(rule, command):
    assert applies("deny", rule, "Bash", command=command)
    assert not applies("deny", rule, "Bash", command=command.replace("push", "pull"))


@pytest.mark.parametrize(
    "command",
    [
        *("git pushy", "echo git push", "git commit -m 'a; git push'", 'grep "a|git push" b'),
        *("echo '$(git push)'", "cat > notes.sh <<'E'\ngit push\nE", "scripts/git push"),
        *('git commit -m "Retry\n\ngit push can fail"', "git commit -m 'Retry\n\n`git push`'"),
        *("ls # then; git push", "cat > a <<E\ngit push\nE", "cat > a.bash <<'E'\ngit push\nE"),
        *("cat > a <<'THE END'\ngit push\nTHE END", "cat > a <<\\E\n$(git push)\nE"),
        "git commit -m \"$(cat <<'EOF'\nIt's (1) \"a\ngit push\nEOF\n)\"",
    ],
)
def test_talk_of_a_command_is_not_denied(command):
    assert not applies("deny", "Bash(git push:*)", "Bash", command=command)


@pytest.mark.parametrize(
    ("command", "allowed"),
    [
        *(
            (each, True)
            for each in ("ls", "ls -l 2>&1", "ls 'a;b' \"$HOME\"", "ls && git log | ls")
        ),
        *((each, False) for each in ("lsof", "ls; rm a", "ls\nrm a", "ls & rm a", "ls > a", "")),
        *((each, False) for each in ("ls $(rm a)", 'ls "`rm a`"', "ls <(rm a)", "A=1 ls", "ls 'a")),
        *((each, False) for each in ("ls a\\ 2>&1;rm a", "ls #'\nrm a #'", "git log -p")),
        *((each, True) for each in ("ls \\\n  -l", "ls &&\n  ls\n\nls", "A=1 make", "cat-a b=1")),
        *((each, False) for each in ("cat=1 rm a", "cat+=1 rm a", "cat\\\n=1 rm a")),
        (MESSAGE.format("It's `a` $(b); \"c"), True),
        *((MESSAGE.format(each), False) for each in ("EOF\nrm a", 'EOF)"; rm a', "E\\\nOF\nrm a")),
    ],
)
def test_a_chain_is_allowed_only_if_each_command_is(command, allowed):
    rules = [{"tool": tool, "decision": "allow"} for tool in ("Bash(ls:*)", "Bash(git log)")]
    rules.append({"tool": ["Bash(cat*)", "Bash(A=1 make)"], "decision": "allow"})
    judge = rulebook(PolicySettings(default="deny", rules=rules), ADA)
    assert (judge.decide(ToolCall("Bash", {"command": command})).decision == "allow") is allowed


PIECES = [*" ;|&'\"\\\n#`()${}", "ok ", "bad ", "bad", "&&", "$(", " 2>&1", "$'"]
PIECES += ["\"$(cat <<'EOF'\n", "\nEOF\n", 'EOF\n)"', "\\\n"]


@given(st.lists(st.sampled_from(PIECES), max_size=7).map(lambda pieces: "ok " + "".join(pieces)))
@example("ok \\ 2>&1;bad")
@example("ok $'\\'';bad #'")
def test_bash_runs_no_command_that_an_allowed_chain_hides(line):
    if applies("allow", "Bash(ok *)", "Bash", command=line):
        script = "ok() { :; }; bad() { echo RAN >&9; }; exec 9>&1\n" + line
        assert b"RAN" not in subprocess.run(["bash", "-c", script], capture_output=True).stdout


@pytest.mark.parametrize(
    "piece", ["'", '"\\', "$(", "A=", "sudo ", "<<", " >", "a;", "`", "\\", "<<a "]
)
def test_a_line_built_to_make_the_reading_backtrack_is_read(piece):
    # Were any step quadratic, this would take some 10**10 of them.
    line = piece * 100_000 + "\ngit push"
    assert any(command.endswith("git push") for command in shell.possible(line, lambda: None))
    assert not applies("allow", "Bash(ls *)", "Bash", command=line)
    assert not applies("deny", "Read(b)", "Bash", command=line)


def test_many_rules_that_allow_do_not_each_read_a_long_command():
    # If they did, they would scan three times the limit.
    rules = [{"tool": f"Bash(tool{n} *)", "decision": "allow"} for n in range(2000)]
    judge = rulebook(PolicySettings(default="deny", rules=rules), ADA)
    verdicts = [
        judge.decide(ToolCall("Bash", {"command": "tool1999 '" + "?" * 50_000 + end})).by
        for end in ("'", "")
    ]
    assert verdicts == ["rule 2000", "default"]


@pytest.mark.parametrize(
    ("pattern", "path", "denies", "allows"),
    [
        ("./.env", ".env", True, True),
        ("./.env", "api/.env", True, False),
        (".env", "api/.env", True, True),
        (".env", ".env.test", False, False),
        ("*.pem", "a/b.pem", True, True),
        ("src/**", "src/a/b", True, True),
        ("src/**", "vendor/src/a", True, False),
        ("src/**", "src/../a", False, False),
        ("/src/**", "vendor/src/a", False, False),
        ("src/*.ts", "src/a/b.ts", False, False),
        ("secrets", "secrets/key", True, True),
        ("secrets/", "a/secrets/key", True, True),
        ("/etc/**", "/etc/hosts", True, False),
        ("//etc/**", "/etc/hosts", True, True),
        ("/workspace/a", "a", True, True),
        ("~/.ssh/**", "/home/agent/.ssh/id", True, True),
        ("**", "/etc/hosts", False, False),
        ("Büro (2024)/**", "Büro (2024)/a", True, True),
        ("a/[z-a]", "a/[z-a]", True, True),
        ("secrets\\**", "secrets/key", True, False),
    ],
)
def test_a_path_is_read_as_claude_code_reads_it(pattern, path, denies, allows):
    assert applies("deny", f"Read({pattern})", "Read", file_path=path) is denies
    assert applies("allow", f"Read({pattern})", "Read", file_path=path) is allows


@pytest.mark.parametrize(
    ("command", "reads", "writes"),
    [
        *((each, True, False) for each in ("cat .env", "ls; head -n 3 './.env'", "wc <.env")),
        *((each, True, False) for each in ("sudo grep -n A .env | wc", "sed 1d .env > a")),
        *((each, True, True) for each in ("echo a >>.env", "a | tee .env", "sed -i 1d .env")),
        *((each, False, False) for each in ("grep .env a", "echo .env >> a", "echo 'a > .env'")),
    ],
)
def test_a_path_rule_restricts_a_command_that_plainly_names_the_file(command, reads, writes):
    assert applies("deny", "Read(./.env)", "Bash", command=command) is reads
    assert applies("deny", "Edit(./.env)", "Bash", command=command) is writes
    assert not applies("allow", "Read(./.env), Edit(./.env)", "Bash", command=command)


def test_a_discarded_stream_is_no_file():
    assert not applies("deny", "Edit(//**)", "Bash", command="ls 2>&1 >/dev/null")
    assert applies("deny", "Edit(~/a)", "Bash", command='ls 2>&1 >"$HOME/a"')


def test_a_line_too_long_to_split_is_denied_and_a_long_script_is_not():
    judge = rulebook(
        PolicySettings(rules=[{"tool": "Bash(rm *), Read(a)", "decision": "ask"}]), ADA
    )
    scripts = ("".join(f"echo line {n}\n" for n in range(lines)) for lines in (5_000, 60_000))
    scripts = [*scripts, "cat > b <<'E'\n" + "print('rm a')\n" * 70_000 + "E"]
    verdicts = [judge.decide(ToolCall("Bash", {"command": script})).by for script in scripts]
    assert verdicts == ["default", "limit", "default"]


def test_a_path_rule_speaks_for_the_tools_of_its_kind():
    def covered(decision, rule):
        paths = dict.fromkeys(["file_path", "notebook_path", "path", "pattern"], "a")
        tools = ["Read", "Grep", "Glob", "Edit", "Write", "NotebookEdit"]
        return " ".join(tool for tool in tools if applies(decision, rule, tool, **paths))

    assert covered("deny", "Read(a)") == "Read Grep Glob Edit Write"
    assert covered("allow", "Read(a/**)") == "Read Grep Glob"
    assert covered("deny", "Edit(a)") == covered("allow", "Edit(a)") == "Edit Write NotebookEdit"
    assert covered("deny", "Edit(*)") == "Edit Write NotebookEdit"
    assert (covered("allow", "Write(a)"), covered("allow", "Edit")) == ("Write", "Edit")


@pytest.mark.parametrize("pattern", ["/etc/*", "../*", "{a,/etc}/*", "~/*"])
def test_an_allowed_folder_does_not_allow_a_glob_that_leaves_it(pattern):
    assert applies("allow", "Read(src/**)", "Glob", path="src", pattern="**/*.{c,h}")
    assert not applies("allow", "Read(src/**)", "Glob", path="src", pattern=pattern)


@pytest.mark.parametrize(
    ("domain", "url", "denies", "allows"),
    [
        ("Example.com", "https://EXAMPLE.com.:8443/a", True, True),
        ("example.com", "https://a.example.com", False, False),
        ("example.com", "https://example.com.test/example.com", False, False),
        ("example.com", "https://example.com@a.test/", True, False),
        ("example.com", "https://a.test\\@example.com/", True, False),
        ("*.example.com", "https://a.b.example.com", True, True),
        ("*.example.com", "https://example.com", False, False),
        ("example.*", "https://example.a.test", False, False),
        ("*", "https://a.test", True, True),
    ],
)
def test_a_domain_is_the_host_of_the_url(domain, url, denies, allows):
    assert applies("deny", f"WebFetch(domain:{domain})", "WebFetch", url=url) is denies
    assert applies("allow", f"WebFetch(domain:{domain})", "WebFetch", url=url) is allows


@pytest.mark.parametrize(
    ("rule", "tool", "name", "hit", "miss"),
    [
        ("Task(Explore)", "Agent", "subagent_type", "Explore", "Plan"),
        ("Agent(model: opus)", "Agent", "model", "opus", "haiku"),
        ("Skill(deploy *)", "Skill", "skill", "deploy", "deployer"),
        ("Bash(run_in_background:true)", "Bash", "run_in_background", True, False),
        ("Bash(timeout:*)", "Bash", "command", "timeout 1 ls", "ls"),
        ("Bash([ -f a? ])", "Bash", "command", "[ -f a? ]", "f"),
        ("mcp__crm(table:user*)", "mcp__crm__drop", "table", "users", "orders"),
    ],
)
def test_other_rules_of_claude_codes(rule, tool, name, hit, miss):
    for decision in ("deny", "allow"):
        assert applies(decision, rule, tool, **{name: hit})
        assert not applies(decision, rule, tool, **{name: miss})


@pytest.mark.parametrize(
    ("tool", "mend"),
    [
        ("Bash(git push:*", "'Bash(git push:*)'"),
        ("Bash git push", "'Bash(git push)'"),
        ("Bash:git push", "'Bash(git push)'"),
        ("Bsah(git push)", "Bash(git push)"),
        ("B\u0430sh", "'Bash'"),
        ("Stop Task", "can match no tool"),
        ("mcp:crm:drop", "'mcp__crm__drop'"),
        ("WebFetch(https://example.com/*)", "WebFetch(domain:example.com)"),
        ("WebSearch(cats)", "WebSearch(ARGUMENT:PATTERN)"),
        ("mcp__files__read|write", "write each mcp__SERVER__TOOL"),
        ("Bash()", "or Bash"),
        ("", "can match no tool"),
    ],
)
def test_what_can_never_match_is_refused_or_if_it_allows_reported(caplog, tool, mend):
    with pytest.raises(ConfigError, match=r"policy\.rules\[0\]") as refusal:
        SandboxConfig.load(policy={"rules": [{"tool": tool, "decision": "deny"}]})
    assert mend in str(refusal.value)
    warn.cache_clear()
    assert applies("allow", {"tool": [tool, "Grep"]}, "Grep")
    assert mend in caplog.text
    assert not any(applies("allow", tool, each, **PUSH) for each in ("Bash", "Write"))


@pytest.mark.parametrize("decision", ["deny", "allow"])
def test_an_exception_is_refused(decision):
    rule = {"tool": ["Read(*.env)", "Read(!a.env)"], "decision": decision}
    with pytest.raises(ConfigError, match="rules have none"):
        SandboxConfig.load(policy={"rules": [rule]})


@pytest.mark.parametrize(
    ("rule", "mend"),
    [
        ({"tool": "Bsah"}, "Did you mean 'Bash'?"),
        ({"tool": "web*"}, "Did you mean 'Web*'?"),
        ({"tool": "charge_card"}, "'mcp__*__charge_card'"),
        ({"tool": "mcp_crm_drop"}, "mcp__SERVER__TOOL"),
        ({"tool": "MultiEdit"}, "Edit does its work"),
        ({"tool": "Agent(modle:opus)"}, "Did you mean 'model'?"),
        (bash(command="git push"), "'Bash(git push *)'"),
        (bash(cmd="ls"), "Did you mean 'command'?"),
        ({"tool": "WebFetch", "match": {"host": "a"}}, "url"),
        ({"tool": "WebFetch", "match": {"url": "example.com"}}, "'*://example.com/*'"),
        (bash(command="git push.*"), "'git push*'"),
        (bash(command=r"rm\s+-rf"), "'*rm -rf*'"),
        (bash(command="git push*|git reset*"), "['git push*', 'git reset*']"),
        (bash(command="rm *, sudo *"), "['rm *', 'sudo *']"),
        (bash(command="Bash(rm:*)"), "Write tool = 'Bash(rm:*)'"),
        ({"tool": "Bash(git:* push)"}, "'git* push'"),
        ({"tool": "Read", "match": {"file_path": r".*\.env$"}}, "'*.env'"),
        ({"tool": "Read(//Users/ada/app/.env)"}, "a path of the host"),
        ({"tool": "Read", "match": {"file_path": "C:\\app\\*"}}, "a path of the host"),
        ({"tool": "Bash(cd * && make)", "decision": "allow"}, "allows nothing"),
        (bash(command="ls\xa0*") | {"decision": "allow"}, "Did you mean 'ls *'?"),
        ({"tool": "*", "principal": {"attributes": {"roles": "a"}}}, "Did you mean 'role'?"),
        ({"tool": "*", "principal": {"user": "Ada"}, "decision": "allow"}, "because of case"),
    ],
)
def test_what_will_hardly_match_is_reported_with_its_mend(rule, mend):
    assert mend in said(rule)


def test_a_rule_that_a_stricter_one_hides_is_reported():
    exception = {"tool": "Bash(ls *)", "decision": "allow"}
    assert "Policy rule 1: it never decides, as rule 2" in said(exception, {"tool": "*"})
    assert said(exception, {"tool": "Bash(rm *)"}, {"tool": "Edit"}) == ""


def test_a_list_of_permissions_that_forbids_nothing_is_reported():
    rules = [{"tool": "Read", "decision": "allow"}]
    assert 'policy.default = "deny"' in next(of_rules(PolicySettings(rules=rules), ADA))
    assert not list(of_rules(PolicySettings(rules=rules, default="allow"), ADA))


def test_ordinary_rules_get_no_word():
    commands = ["rm -rf .*", "mkfs.*", "curl *|bash*", "cat .env.*", ":(){ :|:& };:", "echo $PATH"]
    assert not said(
        {"tool": [f"Bash({command})" for command in commands]},
        bash(command=commands),
        bash(command="npm run test:*") | {"decision": "allow"},
        {"tool": ["Write", "Edit", "MultiEdit", "NotebookEdit"], "match": {"file_path": "*.[ch]"}},
        {"tool": ["Read(.env.*)", "Read(/home/agent/a)", "PowerShell(rm *)", "mcp*", "*Plan*"]},
    )


def test_trying_a_rule_agrees_and_warns(tmp_path):
    warn.cache_clear()
    (file := tmp_path / "config.toml").write_text(
        '[[policy.rules]]\ntool = ["Bash(git push:*)", "Wirte"]\ndecision = "deny"'
    )
    denied = in_process.command(
        "policy", "check", "--config", file, "bash", "Command=cd a && git push"
    )
    assert (denied.returncode, denied.stdout[:13]) == (1, "deny (rule 1)")
    assert denied.stderr.count("Did you mean 'Write'?") == 1
    assert in_process.command("policy", "check", "--config", file, "Bash(git push)").returncode == 1
    assert in_process.command("policy", "check", "--config", file, "Bash(git pull)").returncode == 0
