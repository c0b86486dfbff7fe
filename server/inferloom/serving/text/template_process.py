"""A program that renders one chat template, as transformers does. It imports nothing of inferloom's.

jinja2's sandbox keeps a template from Python's objects, but not from looping for ever or filling memory, so the system
holds this process to its limits. Each line in is JSON: first the template, and then the variables of one rendering.
Each line out is JSON too: `[text, null]` or `[null, why not]`.
"""

import json
import resource
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def main(seconds: int, most_bytes: int, most_characters: int) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    source, template = json.loads(sys.stdin.readline()), None
    for line in sys.stdin:
        # Nothing handles its signal, which therefore ends the process even inside a long call.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            template = template or environment.from_string(source)
            if len(text := template.render(json.loads(line))) > most_characters:
                _refuse(f"it makes {len(text)} characters, and --max-text-bytes is {most_characters}")
            answer = json.dumps([text, None])
        except MemoryError:
            answer = json.dumps([None, f"it needs more than {most_bytes >> 20} MiB"])
        except Exception as error:
            answer = json.dumps([None, str(error)[:1000] or type(error).__name__])
        print(answer, flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
