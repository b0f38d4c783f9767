"""Holds our requests and the stand-ins to the published APIs, by way of two clients for them.

githubkit is generated from GitHub's OpenAPI description. python-gitlab lists the parameters of
each route, but has no schema for replies.
"""

import inspect
import json
from typing import get_args
from urllib.parse import parse_qsl, unquote

import githubkit
import gitlab
import pytest
from githubkit.exception import RequestFailed
from githubkit_schemas.latest import models
from gitlab.v4.objects import ProjectMergeRequestManager
from pydantic import BaseModel, TypeAdapter

from tests.support.forges import GitHub, GitLab


def conforms(value, annotation):
    """Each field that is there is a published one, of its published type."""
    options = [annotation, *get_args(annotation)]
    options += [inner for option in options for inner in get_args(option)]
    if isinstance(value, list):
        return all(conforms(each, annotation) for each in value)
    if not isinstance(value, dict):
        TypeAdapter(annotation).validate_python(value, strict=True)
        return True
    model = next(each for each in options if inspect.isclass(each) and issubclass(each, BaseModel))
    fields = {field.alias or name: field.annotation for name, field in model.model_fields.items()}
    return all(key in fields and conforms(each, fields[key]) for key, each in value.items())


def routes(seen):
    return {(each.method, each.path) for each in seen}


@pytest.fixture
def ours(server, propose, branch):
    """Every kind of request that we send: list, read the branch, create, describe and close."""
    server.end(server.add("Earlier", None, branch, "main"))
    server.commit(branch, {"a.txt": "c\n"})
    usual, rival = server.answer, server.add("Rival", "", "unseen", "main")

    def answer(seen):
        reply = usual(seen)
        rival.head = branch if seen.method == "POST" else rival.head
        return reply

    server.answer = answer
    propose(draft=True)
    propose()
    server.answer = usual
    seen, server.seen = server.seen, []
    return seen


def test_the_check_finds_a_field_that_is_not_published():
    assert conforms([{"head": {"repo": {"id": 1}}}], models.PullRequestSimple)
    assert not conforms([{"head": {"repo": {"iid": 1}}}], models.PullRequestSimple)
    with pytest.raises(ValueError):
        conforms({"number": "1"}, models.PullRequest)


@pytest.mark.parametrize("kind", [GitHub])
def test_github(server, ours, branch):
    with githubkit.GitHub(server.token, base_url=server.api, trust_env=False) as client:
        pulls = client.rest.pulls
        listed = pulls.list("acme", "app", state="open", head=f"acme:{branch}").json()
        assert [each["title"] for each in listed] == ["Rival"]
        with pytest.raises(RequestFailed) as twin:
            pulls.create("acme", "app", title="Twin", head=branch, base="main")
        assert twin.value.response.status_code == 422
        assert conforms(twin.value.response.json(), models.ValidationError)
        pulls.update("acme", "app", 2, state="closed")
        pulls.update("acme", "app", 3, body="Edited")
        assert (server.requests, server.history[2].body) == ([], "Edited")
        created = pulls.create("acme", "app", title="New", head=branch, base="main", draft=True)
        assert (created.status_code, server.requests[0].draft) == (201, True)
        reference = client.rest.git.get_ref("acme", "app", f"heads/{branch}".replace("#", "%23"))
        assert reference.json()["object"]["sha"] == server.tip(branch)
        queries = inspect.get_annotations(pulls.list)

    def plain(seen):
        return {(method, unquote(path)) for method, path in routes(seen)}

    assert plain(ours) == plain(server.seen)
    bodies = {
        "POST": models.ReposOwnerRepoPullsPostBody,
        "PATCH": models.ReposOwnerRepoPullsPullNumberPatchBody,
    }
    for each in ours:
        if each.method in bodies:
            bodies[each.method].model_validate_json(each.body)
            assert conforms(json.loads(each.body), bodies[each.method])
            reply = models.PullRequest
        else:
            for name, value in parse_qsl(each.query):
                assert "Literal" not in queries[name] or repr(value) in queries[name]
                assert value.isdigit() == ("[int]" in queries[name])
            reply = models.GitRef if "/git/ref/" in each.path else models.PullRequestSimple
        assert conforms(json.loads(each.reply), reply)


@pytest.mark.parametrize("kind", [GitLab])
def test_gitlab(server, ours, branch):
    with gitlab.Gitlab(server.origin, private_token=server.token) as client:
        client.session.trust_env = False
        project = client.projects.get("acme/app", lazy=True)
        merges = project.mergerequests
        wanted = {"title": "Draft: New", "source_branch": branch, "target_branch": "main"}
        listed = merges.list(state="opened", source_branch=branch, get_all=False)
        assert [(each.iid, each.title) for each in listed] == [(2, "Rival")]
        with pytest.raises(gitlab.GitlabCreateError, match=r"409.*already exists"):
            merges.create(wanted)
        merges.update(2, {"state_event": "close"})
        merges.update(3, {"description": "Edited"})
        assert (server.requests, server.history[2].body) == ([], "Edited")
        assert merges.create(wanted).draft
        assert project.branches.get(branch).commit["id"] == server.tip(branch)

    assert routes(ours) == routes(server.seen)
    published = ProjectMergeRequestManager
    for each in ours:
        if each.method == "GET":
            assert set(dict(parse_qsl(each.query))) <= {
                *published._list_filters,
                "page",
                "per_page",
            }
        else:
            names = published._create_attrs if each.method == "POST" else published._update_attrs
            sent = set(json.loads(each.body))
            assert set(names.required) <= sent <= {*names.required, *names.optional}
