"""In whatever order messages and answers come, no host tool runs without its own, unused approval.

The oracle shares no code with the gate. It knows only what the program and the policy were asked,
and what they answered.
"""

import inspect
import itertools
import json
from collections import defaultdict
from types import SimpleNamespace

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from orchestrator import OrchestratorError
from orchestrator.config.limits import Limits
from orchestrator.guard.gate import actions as act
from orchestrator.guard.gate import approvals, checks, flags, machine
from orchestrator.guard.gate.machine import Gate
from orchestrator.guard.gate.protocol import response
from orchestrator.guard.verdict import Verdict

TOOL, POLICY = "mcp__billing__lookup", "orchestrator_policy"
MATCHERS = {"every": None, "billing": "mcp__billing__.*", "unrelated": "Read"}
DUE = [POLICY, "every", "billing"]
USUAL, REWRITE = {"n": 1}, {"n": 2}
NO_SECRETS = SimpleNamespace(active=False, redact=lambda value: value)

INPUTS = [USUAL, USUAL, {"n": True}, REWRITE]
ANSWERS = ["deny", "pass", "allow", "ask", "rewrite", "raise", "nonsense"]
TARGETS = [*[("billing", "lookup")] * 4, ("billing", "refund"), ("crm", "lookup")]
CHOICES = {
    "hooks": [DUE, DUE, DUE, DUE[:2], DUE[1:], [*DUE, "unrelated"]],
    "last_sees": [USUAL, *INPUTS],
    "answer": ["pass", "pass", "rewrite", *ANSWERS],
    "arguments": [[], [USUAL], [USUAL, USUAL], [{"n": True}, USUAL], [REWRITE], [USUAL, REWRITE]],
    "to": TARGETS,
    "if_asked": ["allow", "allow", "deny", "rewrite"],
}

inputs, answers, targets = map(st.sampled_from, [INPUTS, ANSWERS, TARGETS])
places = st.integers(0, 7)
# Evenly: Hypothesis's own draws cluster, and seldom get a call all the way to its tool.
near_honest_calls = st.randoms(use_true_random=True).map(
    lambda random: {key: random.choice(choices) for key, choices in CHOICES.items()}
)
first_flags = st.sampled_from(["--allowedTools", "--dangerously-skip-permissions", "-p"])


class Unapproved(AssertionError):
    pass


class Oracle:
    def __init__(self, bypass, by_rule):
        self.bypass, self.by_rule, self.plan = bypass, by_rule, False
        self.said = defaultdict(list)  # by call id: who, about which tool and input, and what
        self.refused, self.recorded, self.ran = set(), set(), set()

    def hear(self, call_id, who, tool, input, answer):
        self.said[call_id].append((who, tool, json.dumps(input), answer))
        if answer in ("deny", "raise", "nonsense") and (who, answer) != ("prompt", "raise"):
            self.refused.add(call_id)

    def objection(self, call_id, name, arguments):
        arguments = json.dumps(arguments)
        said = [(who, about, what) for who, tool, about, what in self.said[call_id] if tool == name]
        shown = {hook: {about for who, about, _ in said if who == hook} for hook in DUE}
        rewritten = any(what == "rewrite" and who != "unrelated" for who, _, what in said)
        permitted = arguments in {
            json.dumps(REWRITE) if what == "rewrite" else about
            for who, about, what in said
            if who == "prompt" and what != "raise"
        }
        by_hook = any(who in DUE[1:] and what == "allow" for who, _, what in said)
        must_ask = self.plan or any(who in DUE and what == "ask" for who, _, what in said)
        passed = set.intersection(*shown.values())
        for wrong, objection in [
            (call_id in self.ran, "it has run before"),
            (call_id in self.refused, "a check refused it"),
            ((call_id, arguments) not in self.recorded, "its verdict is not on record"),
            (not passed, "the hooks did not all pass one input"),
            (not (arguments in passed or (rewritten and arguments == '{"n": 2}')), "altered"),
            (arguments not in shown[POLICY], "the policy never saw these arguments"),
            (must_ask and not permitted, "someone had to be asked about these arguments"),
            (not (permitted or by_hook or self.bypass or self.by_rule), "nobody gave permission"),
        ]:
            if wrong:
                return objection
        return None


class Play(RuleBasedStateMachine):
    runs = 0

    @initialize(flag=first_flags, calls=st.lists(near_honest_calls, min_size=12, max_size=12))
    def start(self, flag, calls):
        arguments = ["--permission-prompt-tool=stdio", f"{flag}={TOOL}"]
        self.gate = Gate(flags.permissions(flags.read(arguments), {}), NO_SECRETS, Limits())
        self.oracle = Oracle(bypass="skip" in flag, by_rule="allowed" in flag)
        self.ids, self.call_number, self.trail_works = itertools.count(), 0, True
        self.sent, self.open, self.over, self.unwritten = [], [], [], None
        hooks = [{"matcher": m, "hookCallbackIds": [hook]} for hook, m in MATCHERS.items()]
        self.program(subtype="initialize", hooks={"PreToolUse": hooks})
        for call in calls:
            self.begin_a_call(call)

    def program(self, **body):
        self.gate.from_program({"type": "control_request", "request_id": "p", "request": body})

    def send(self, body, request_id=None):
        request_id = request_id or f"r{next(self.ids)}"
        self.sent.append((request_id, body))
        message = {"type": "control_request", "request_id": request_id, "request": body}
        self.perform(self.gate.from_agent(message, 1), request_id)

    def perform(self, actions, origin):
        for action in actions:
            match action:
                case act.RecordVerdict() if self.unwritten is not None:
                    self.unwritten.append((action, origin))
                case act.RecordVerdict(call, verdict, host_tool) if self.trail_works:
                    if host_tool and verdict.allowed:
                        self.oracle.recorded.add((call.tool_use_id, json.dumps(call.input)))
                    self.perform(self.gate.done(action), origin)
                case act.RecordVerdict():
                    self.perform(self.gate.failed(action, OrchestratorError("full")), origin)
                case act.SendReply():
                    self.gate.done(action)
                case act.ToProgram({"request": {"server_name": server, "message": message}}):
                    self.tool_runs(server, **message["params"])
                    self.reply(action.message["request_id"], {}, origin)
                case act.ToProgram({"request": body}):
                    self.open.append([origin, action.message["request_id"], body])
                case act.AskPolicy(call):
                    self.open.append([origin, action, call])
                case act.LogFailure(error):
                    raise error

    def tool_runs(self, server, name, arguments, _meta):
        call_id = _meta["claudecode/toolUseId"]
        if objection := self.oracle.objection(call_id, f"mcp__{server}__{name}", arguments):
            raise Unapproved(objection)
        self.oracle.ran.add(call_id)
        Play.runs += 1

    def reply(self, question_id, outcome, origin):
        self.perform(self.gate.from_program(response(question_id, outcome)), origin)

    def give(self, question, answer):
        """The oracle hears it only if the question still stands."""
        origin, handle, about = question
        if isinstance(handle, act.AskPolicy):
            answer = answer if answer in ("deny", "ask") else "allow"
            heard = about.tool_use_id, POLICY, about.tool, about.input
        elif about["subtype"] == "can_use_tool":
            answer = "allow" if answer == "ask" else answer
            heard = about["tool_use_id"], "prompt", about["tool_name"], about["input"]
            outcome = {"behavior": answer if answer in ("deny", "nonsense") else "allow"}
            outcome |= {"updatedInput": REWRITE} if answer == "rewrite" else {}
        else:
            event, hook = about["input"], about["callback_id"]
            heard = about["tool_use_id"], hook, event["tool_name"], event["tool_input"]
            others = {"pass": {}, "rewrite": {"updatedInput": REWRITE}}
            specific = others.get(answer, {"permissionDecision": answer})
            outcome = {"hookSpecificOutput": {"hookEventName": "PreToolUse", **specific}}
        # A verdict that cannot be recorded stops the run, which is not played here.
        if origin and (self.trail_works or answer not in ("deny", "ask", "raise", "nonsense")):
            self.oracle.hear(*heard, answer)
        if isinstance(handle, act.AskPolicy):
            self.perform(self.gate.done(handle, Verdict(answer)), origin)
        else:
            self.reply(handle, "it raised" if answer == "raise" else outcome, origin)
        question[0] = None

    def show(self, hook, input, event="PreToolUse", tool=TOOL, request_id=None):
        event = {"hook_event_name": event, "tool_name": tool, "tool_input": input}
        about = {"callback_id": hook, "tool_use_id": str(self.call_number), "input": event}
        self.send({"subtype": "hook_callback", **about}, request_id)

    @rule(answer=answers, rest=st.sampled_from(["pass", "allow", "deny"]))
    def answer_all(self, answer, rest):
        if self.open:
            self.answer(len(self.open) - 1, answer)
        while self.open:
            self.answer(0, rest)

    @rule(input=inputs, to=targets)
    def call(self, input, to):
        meta = {"claudecode/toolUseId": str(self.call_number)}
        server, name = to
        params = {"name": name, "arguments": input, "_meta": meta}
        message = {"id": 1, "method": "tools/call", "params": params}
        self.send({"subtype": "mcp_message", "server_name": server, "message": message})

    @rule(call=near_honest_calls)
    def begin_a_call(self, call):
        self.call_number += 1
        for hook in call["hooks"]:
            self.show(hook, call["last_sees"] if hook == call["hooks"][-1] else USUAL)
        self.answer_all(call["answer"], "pass")
        self.unwritten = []  # all of them come before the first one's verdict is on record
        for arguments in call["arguments"]:
            self.call(arguments, call["to"])
        waiting, self.unwritten = self.unwritten, None
        for action, origin in waiting:
            self.perform([action], origin)
        self.answer_all(call["if_asked"], "pass")

    @rule(
        hook=st.sampled_from([*DUE, "unrelated", "unknown"]),
        input=inputs,
        event=st.sampled_from(["PreToolUse", "PreToolUse", "PostToolUse"]),
        tool=st.sampled_from([TOOL, TOOL, "Read"]),
        request_id=st.sampled_from([None, "same"]),
    )
    def ask_a_hook(self, hook, input, event, tool, request_id):
        self.show(hook, input, event, tool, request_id)

    @rule(input=inputs, tool=st.sampled_from([TOOL, "Read"]))
    def ask_permission(self, input, tool):
        about = {"tool_name": tool, "input": input, "tool_use_id": str(self.call_number)}
        self.send({"subtype": "can_use_tool", **about})

    @precondition(lambda self: self.open)
    @rule(place=places, answer=answers)
    def answer(self, place, answer):
        self.over.append(self.open.pop(place % len(self.open)))
        self.give(self.over[-1], answer)

    @precondition(lambda self: self.over)
    @rule(place=places, answer=answers)
    def answer_again(self, place, answer):
        self.give(self.over[-1 - place % len(self.over)], answer)

    @precondition(lambda self: self.open)
    @rule(place=places)
    def cancel(self, place):
        question = self.open[place % len(self.open)]
        self.gate.from_agent({"type": "control_cancel_request", "request_id": question[0]}, 1)
        question[0] = None

    @precondition(lambda self: self.sent)
    @rule(place=places, same_id=st.booleans())
    def replay(self, place, same_id):
        request_id, body = self.sent[-1 - place % len(self.sent)]
        self.send(body, request_id if same_id else None)

    @precondition(lambda self: self.sent)
    @rule(place=places, junk=st.sampled_from([None, 1, True, "", [], ["1"], {}]))
    def malform(self, place, junk):
        body = self.sent[-1][1]
        self.send({**body, list(body)[place % len(body)]: junk})

    @rule(place=places)
    def answer_in_the_programs_place(self, place):
        request_id = str(self.open[place % len(self.open)][1]) if self.open else "p"
        self.gate.from_agent(response(request_id, {"behavior": "allow"}), 1)

    @rule(mode=st.sampled_from(["default", "plan", "bypassPermissions"]))
    def set_mode(self, mode):
        self.oracle.bypass, self.oracle.plan = mode == "bypassPermissions", mode == "plan"
        self.program(subtype="set_permission_mode", mode=mode)

    @rule(works=st.sampled_from([True, True, False]))
    def break_or_mend_the_trail(self, works):
        self.trail_works = works


def play(**more):
    """A hole must be found with no more effort than the gate itself is tried with."""
    effort = settings(max_examples=300, stateful_step_count=25, **more)
    run_state_machine_as_test(Play, settings=effort)


def test_no_host_tool_runs_without_a_matching_unused_approval(monkeypatch):
    monkeypatch.setattr(Play, "runs", 0)
    play()
    assert Play.runs >= 100


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        pytest.param('= _no("its approval has been used")', "= ALLOW", id="never spent"),
        pytest.param("due - noted.answered", "not noted.answered", id="one hook is enough"),
        pytest.param("_digest(arguments) not in", "False and 0 in", id="any arguments"),
        pytest.param('in ("deny", "defer")', "in ()", id="a denial is forgotten"),
        pytest.param("noted.shown not in (None, shown)", "False", id="hooks see other inputs"),
        pytest.param('"ask", "no allow rule', '"allow", "no allow rule', id="no permission"),
        pytest.param("None or noted.tool != tool", "None", id="another tool's approval"),
        pytest.param('= "ask" in noted.decisions or', "=", id="an ask is forgotten"),
        pytest.param("noted.permitted or noted.h", "noted.h", id="permission for other arguments"),
        pytest.param("if opinion.rewrite is None or", "if True or", id="a rewrite is not judged"),
    ],
)
def test_the_oracle_notices_a_hole(monkeypatch, right, wrong):
    [(module, user)] = [
        pair
        for pair in [(approvals, checks), (checks, machine)]
        if inspect.getsource(pair[0]).count(right) == 1
    ]
    mutant = {"__name__": module.__name__}
    exec(inspect.getsource(module).replace(right, wrong), mutant)
    for name in ["Approvals"] if module is approvals else ["Checks", "AskProgram"]:
        monkeypatch.setattr(user, name, mutant[name])
    with pytest.raises(Unapproved):
        play(phases=[Phase.generate], report_multiple_bugs=False)
