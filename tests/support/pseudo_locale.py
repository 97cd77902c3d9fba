"""A locale that replaces every letter of a translated string, so that only the project's own text remains ASCII."""

import re
from contextlib import contextmanager
from pathlib import Path
from string import ascii_letters
from unittest.mock import patch

from django.utils import translation
from django.utils.translation.trans_real import DjangoTranslation

from tests.admin.client import Element

FULLWIDTH_LETTERS = str.maketrans({letter: chr(ord(letter) + 0xFEE0) for letter in ascii_letters})
PLACEHOLDER = re.compile(r"(%(?:\(\w+\))?[\d.]*[a-z%]|\{[^}]*\}|<[^>]*>|&\w+;)")
PHRASE = re.compile(r"(?<![\w.-])[A-Za-z]{2,}(?: [A-Za-z]+)*(?![\w-]|\.\w)")
CODE_TAGS = ("code", "pre", "script", "style")


def translate_message(catalog, message):
    parts = PLACEHOLDER.split(message.rpartition("\x04")[2])  # pgettext() passes its context before U+0004
    return "".join(part if index % 2 else part.translate(FULLWIDTH_LETTERS) for index, part in enumerate(parts))


def translate_plural(catalog, singular, plural, count):
    return translate_message(catalog, singular if count == 1 else plural)


@contextmanager
def activate_pseudo_locale():
    methods = {"gettext": translate_message, "ngettext": translate_plural}
    with patch.multiple(DjangoTranslation, **methods), translation.override("en-us"):
        yield


def iter_texts(element):
    yield from (element.attrs.get(name) or "" for name in ("title", "aria-label", "placeholder", "alt"))
    if element.tag == "input" and element.attrs.get("type") == "submit":
        yield element.attrs["value"]
    for child in element.children if element.tag not in CODE_TAGS else ():
        yield from iter_texts(child) if isinstance(child, Element) else [child]


def find_untranslated(elements, app, data):
    """Return the ASCII phrases that occur neither in the source of the package `app` nor in the strings of `data`."""
    sources = [path.read_text() for path in Path(app.__file__).parent.glob("*.py")]
    project_text = re.sub(r"[\W_]+", " ", " ".join(["", "UTC", *sources, *map(str, data), ""]).lower())
    phrases = {phrase for element in elements for text in iter_texts(element) for phrase in PHRASE.findall(text)}
    return {phrase for phrase in phrases if f" {phrase.lower()} " not in project_text}


def crawl_pages(staff, urls):
    """Yield the content of each page, and of the pages that its GET forms open."""
    for url in urls:
        pages = [page := staff.get(url)]
        for form in page.find_all("form"):
            if form.attrs.get("method") == "get" and (buttons := form.get_texts("button")):
                pages.append(page.submit_form(buttons[0]))
        for page in pages:
            assert page.status == 200, page.url
            yield (page.find_all("#content") or page.find_all("body"))[0]
