"""Writes a string schema as a Lark terminal, for strings that have no quotes or escapes."""

import re

from llguidance import regex_to_lark

from ferrule.frontend.structured_output.branches import Branch
from ferrule.frontend.structured_output.definition import ANY_TEXT, literal

_DAY = "(0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31"
_DATE = f"[0-9]{{4}}-({_DAY})"
_HOURS_MINUTES = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOURS_MINUTES}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOURS_MINUTES})"
_CLOCK = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_CALENDAR = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,48}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL}){{0,4}}"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_GROUP = "[0-9a-fA-F]{1,4}"
_SHORT_IPV6 = "|".join(
    f"({_GROUP}(:{_GROUP}){{0,{before - 1}}})?::({_GROUP}(:{_GROUP}){{0,{6 - before}}})?"
    for before in range(1, 7)
)
_URI_CHAR = "([a-zA-Z0-9._~!$&'()*+,;=:@-]|%[0-9a-fA-F]{2})"
_URI_PATH = f"(//({_HOST}(:[0-9]+)?)?(/{_URI_CHAR}*)*|{_URI_CHAR}+(/{_URI_CHAR}*)*)"
# Each allows the usual values of its format, and no invalid ones.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_CALENDAR}({_CLOCK})?|{_CLOCK}|[0-9]+W)",
    "email": rf"[a-zA-Z0-9_+'-]+(\.[a-zA-Z0-9_+'-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_GROUP}(:{_GROUP}){{7}}|{_SHORT_IPV6}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_PATH}(\?({_URI_CHAR}|[/?])*)?(#({_URI_CHAR}|[/?])*)?",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_PATTERN_ITEM = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def raw_string(branch: Branch, closing: str) -> str | None:
    """Matches the strings that fit the branch and do not hold `closing`. None if there are none."""
    low, high = branch.get("minLength", 0), branch.get("maxLength")
    if high is not None and low > high:
        return None
    terms = [f"/(?s:.{{{low},{'' if high is None else high}}})/"]
    if "enum" not in branch:
        terms.append(f"~({ANY_TEXT} {literal(closing)} {ANY_TEXT})")
    elif values := [value for value in branch["enum"] if closing not in value]:
        terms.append(f"({' | '.join(map(literal, values))})")
    else:
        return None
    if "format" in branch:
        terms.append(regex(_FORMATS[branch["format"]]))
    if "pattern" in branch:
        terms.append(searching(branch["pattern"]))
    return " & ".join(terms)


def regex(pattern: str) -> str:
    """Quotes a regex for Lark. As in a schema, its digits and word characters are ASCII."""
    return f"/{regex_to_lark(pattern, 'dw')}/"


def searching(pattern: str) -> str:
    """Matches the texts in which a schema's `pattern` is found, which need not be anchored."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for item in _PATTERN_ITEM.findall(pattern):
        depth += (item == "(") - (item == ")")
        if item == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(item)
    # An anchor inside a group is taken to hold for the whole alternative, which allows less.
    return regex("|".join(map(_whole_text, alternatives)))


def _whole_text(items: list[str]) -> str:
    """Drops an alternative's anchors, and allows any text on a side that has none."""
    before, after = ("" if anchor in items else "(?s:.*)" for anchor in "^$")
    return f"{before}({''.join(item for item in items if item not in '^$')}){after}"
