"""A test client for staff users that parses pages and submits their forms as rendered, without JavaScript."""

from dataclasses import dataclass, field
from html.parser import HTMLParser
from urllib.parse import urljoin

from django.contrib.admin.utils import quote
from django.contrib.auth.models import Group, Permission, User
from django.db.models import Q
from django.test import Client
from django.urls import reverse

from sagas.models import Run

VOID_TAGS = {"br", "hr", "img", "input", "link", "meta"}


@dataclass
class Element:
    tag: str
    attrs: dict
    children: list = field(default_factory=list)

    @property
    def text(self):
        return " ".join("".join(self.iter_strings()).split())

    def iter_strings(self):
        for child in self.children:
            yield from [child] if isinstance(child, str) else child.iter_strings()
        yield " " if self.tag in ("td", "th", "dt", "dd", "li", "p") else ""

    def find_all(self, selector):
        """Return the descendants that match a tag, #id or .class. A space is the descendant combinator."""
        first, _, rest = selector.partition(" ")
        found = []
        for child in self.children:
            if isinstance(child, Element):
                names = {"*", child.tag, f"#{child.attrs.get('id')}"}
                if first in names | {f".{name}" for name in (child.attrs.get("class") or "").split()}:
                    found += child.find_all(rest) if rest else [child]
                found += child.find_all(selector)
        return list({id(each): each for each in found}.values())

    def get_details(self, selector):
        """Return the terms and descriptions of the first definition list within `selector`."""
        details = self.find_all(f"{selector} dl")[0]
        return dict(zip(details.get_texts("dt"), details.get_texts("dd"), strict=True))

    def get_texts(self, selector):
        return [each.text for each in self.find_all(selector)]


class Parser(HTMLParser):
    def __init__(self, root):
        super().__init__()
        self.open_elements = [root]

    def handle_starttag(self, tag, attrs):
        element = Element(tag, dict(attrs))
        self.open_elements[-1].children.append(element)
        if tag not in VOID_TAGS:
            self.open_elements.append(element)

    def handle_endtag(self, tag):
        while tag in [each.tag for each in self.open_elements] and self.open_elements.pop().tag != tag:
            pass

    def handle_data(self, data):
        self.open_elements[-1].children.append(data)


class Page(Element):
    def __init__(self, staff, response):
        super().__init__("", {})
        self.staff, self.status, self.html = staff, response.status_code, response.content.decode()
        self.url = response.wsgi_request.get_full_path()
        Parser(self).feed(self.html)

    @property
    def buttons(self):
        return self.get_texts(".sagas-button-form button")

    @property
    def messages(self):
        return " ".join(self.get_texts(".messagelist li"))

    def get_form(self, label):
        """Return the method, URL and fields of the first form that has the button `label`."""
        for form in self.find_all("form"):
            if label in form.get_texts("button") + [each.attrs.get("value") for each in form.find_all("input")]:
                inputs = [
                    each.attrs for each in form.find_all("input") if each.attrs["type"] not in ("submit", "checkbox")
                ]
                fields = {attrs["name"]: attrs.get("value", "") for attrs in inputs if "name" in attrs}
                return form.attrs["method"], urljoin(self.url, form.attrs.get("action", "")), fields
        raise AssertionError(f"No {label} button among {self.get_texts('button')} on {self.url} ({self.status})")

    def submit_form(self, label, **values):
        method, url, fields = self.get_form(label)
        return self.staff.send_request(method, url, fields | values)

    def follow_link(self, text):
        link = next(each for each in self.find_all("#content a") if each.text == text)
        return self.staff.get(urljoin(self.url, link.attrs["href"]))

    def run_action(self, label, rows, **extra):
        """Submit the changelist action `label` for `rows`."""
        value = next(option.attrs["value"] for option in self.find_all("option") if option.text == label)
        return self.submit_form("Run", action=value, index=0, _selected_action=[str(row.pk) for row in rows], **extra)


class StaffClient:
    def __init__(self, name, *codenames, team="north", **flags):
        self.user = User.objects.create(username=name, **{"is_staff": True, **flags})
        condition = Q(content_type__app_label__in=("admin_app", "sagas"), codename__in=codenames)
        assert Permission.objects.filter(condition).count() == len(codenames)
        self.user.user_permissions.set(Permission.objects.filter(condition))
        self.user.groups.add(Group.objects.get_or_create(name=team)[0])
        self.client = Client(enforce_csrf_checks=True)
        self.client.force_login(self.user)

    def send_request(self, method, url, data=None):
        return Page(self, getattr(self.client, method)(url, data, follow=True))

    def get(self, url, **query):
        return self.send_request("get", url, query)

    def open_page(self, target, site="admin", **query):
        """`target` is a model instance, a model, or the name of a page in the Sagas section."""
        return self.get(get_url(target, site), **query)

    def post_form(self, url, fields):
        """Post `fields` with this user's CSRF token, for example those of a form rendered for another user."""
        token = "t" * 32
        self.client.cookies["csrftoken"] = token
        return self.send_request("post", url, {**fields, "csrfmiddlewaretoken": token})


def get_url(target, site="admin"):
    if isinstance(target, str):
        return reverse(f"{site}:sagas_{target}_changelist")
    prefix = f"{site}:{target._meta.app_label}_{target._meta.model_name}"
    if isinstance(target, type):
        return reverse(f"{prefix}_changelist")
    return reverse(f"{prefix}_change", args=[quote(target.pk)])


def get_run(row):
    return Run.objects.filter(subject__startswith=f"{row._meta.label_lower}.", object_id=str(row.pk)).latest("id")


def get_status(row):
    return type(row).objects.get(pk=row.pk).status
