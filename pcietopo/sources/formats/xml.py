"""Finding an XML document in a file, which may have prose around it or be cut short."""

import re
from dataclasses import dataclass
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from pcietopo.errors import InputError
from pcietopo.model.record import Missing
from pcietopo.sources.limits import refuse_larger, refuse_over
from pcietopo.sources.text import cut_short

_MOST_ELEMENTS = 500_000
_MOST_BYTES = 64 << 20
_MOST_DEPTH = 150


@dataclass(frozen=True)
class Document:
    root: Element
    missing: tuple[Missing, ...]
    """Not empty where it was cut short."""


class _Builder(TreeBuilder):
    """Keeps the root at hand, so that what was read of a cut document can be used."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.root: Element | None = None
        self._name, self._depth = name, 0

    def start(self, tag: str, attrs: dict[str, str]) -> Element:
        self._depth += 1
        refuse_over(self._depth, _MOST_DEPTH, "levels of nesting", self._name)
        element: Element = super().start(tag, attrs)
        self.root = element if self.root is None else self.root
        return element

    def end(self, tag: str) -> Element:
        self._depth -= 1
        return super().end(tag)


def find_document(text: str, tag: str, name: str) -> Document | None:
    if "<!ENTITY" in text:
        raise InputError(f"{name}: it declares XML entities, which are refused. Export it again.")
    refuse_over(text.count("<"), 2 * _MOST_ELEMENTS, "XML tags", name)
    text = _without_comments(text)
    starts = list(re.finditer(rf"<{tag}[\s>](?=[^<]{{0,500}}<)", text))
    if not starts:
        return None
    if len(starts) > 1:
        raise InputError(f"{name}: it holds {len(starts)} <{tag}> documents. Give one at a time.")
    body, closing, _ = text[starts[0].start() :].partition(f"</{tag}>")
    refuse_larger(len(body), _MOST_BYTES, name)
    builder = _Builder(name)
    try:
        DefusedXMLParser(target=builder).feed(
            body + closing if closing else body[: body.rfind(">") + 1]
        )
    except (ParseError, DefusedXmlException, UnicodeError) as error:
        raise InputError(
            f"{name}: damaged XML ({error}, from <{tag}>). Export it again."
        ) from error
    cut = cut_short(name)
    return None if builder.root is None else Document(builder.root, () if closing else (cut,))


def _without_comments(text: str) -> str:
    """Hand-written files have comments that XML does not allow."""
    first, *rest = text.split("<!--")
    return first + "".join(part.partition("-->")[2] for part in rest)


def number(text: str | None, base: int = 10) -> int | None:
    """None for what is absent, negative or no number."""
    try:
        value = int((text or "")[:24], base)
    except ValueError:
        return None
    return value if value >= 0 else None
