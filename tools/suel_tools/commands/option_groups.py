"""Groups of options that several commands take, each declared once."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, signature
from typing import Any

Command = Callable[..., Any]


def expand_option_groups(**groups: Callable[..., Any]) -> Callable[[Command], Command]:
    """Return a decorator that shows typer a group's options in place of one command parameter.

    Each keyword in `groups` names a parameter of the command, and gives a function whose own
    parameters are the options. The command receives that function's result.
    """

    def decorate_command(command: Command) -> Command:
        """Return a wrapper of `command` whose signature lists the options of all groups."""
        group_parameters = {
            name: signature(group, eval_str=True).parameters for name, group in groups.items()
        }

        @wraps(command)
        def invoke_command(**options: Any) -> Any:
            """Collect the parsed `options` into their groups, and call the command."""
            group_values = {
                name: group(**{option: options.pop(option) for option in group_parameters[name]})
                for name, group in groups.items()
            }
            return command(**options, **group_values)

        expanded = [
            parameter.replace(kind=Parameter.KEYWORD_ONLY)
            for name, declared in signature(command, eval_str=True).parameters.items()
            for parameter in (
                group_parameters[name].values() if name in group_parameters else [declared]
            )
        ]
        invoke_command.__signature__ = signature(command).replace(parameters=expanded)  # type: ignore[attr-defined]
        invoke_command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in expanded
        }
        return invoke_command

    return decorate_command
