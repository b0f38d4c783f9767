"""What one ecosystem of a project needs, before it is written as a config."""

from dataclasses import dataclass, field

from orchestrator.project.manifests import version


@dataclass
class Step:
    purpose: str
    commands: list[str]
    inputs: list[str]
    variables: dict[str, str] = field(default_factory=dict)


@dataclass
class Recipe:
    steps: list[Step] = field(default_factory=list)
    packages: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    setup: list[str] = field(default_factory=list)
    """Commands that need all the source, and so run before each task."""
    check: str | None = None
    warnings: list[str] = field(default_factory=list)
    """What the user may have to mend."""

    def needs(self, tool: str, wanted: str, debians: str) -> None:
        if version(wanted) > version(debians):
            number = ".".join(map(str, version(wanted)))
            self.warnings.append(
                f"The project asks for {tool} {number}, and Debian 12 has {debians}. "
                "Use an image that has it: `orchestrator image build --base IMAGE`."
            )

    def reaches_out(self, file: str) -> None:
        self.warnings.append(
            f"{file} names an index, a URL or a git repository of its own. A project cannot allow "
            "a host: if you trust that one, add it to the step's `allow`."
        )
