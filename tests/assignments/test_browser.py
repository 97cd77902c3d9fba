"""The inbox in Chromium, with no JavaScript and with a strict CSP."""

import pytest
from django.test import Client
from django.utils.csp import CSP

pytestmark = [pytest.mark.browser, pytest.mark.urls("tests.apps.approvals.urls")]


def test_double_click_reload_and_back(browser, live_server, settings, users, start_claim):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "django.middleware.csp.ContentSecurityPolicyMiddleware"]
    settings.SECURE_CSP = {"default-src": [CSP.NONE], "style-src": [CSP.SELF], "form-action": [CSP.SELF]}
    runs = [start_claim(title=title, status="finance")[1] for title in ("First", "Second", "Third")]
    (client := Client()).force_login(users.fay)
    context = browser.new_context(java_script_enabled=False, viewport={"width": 360, "height": 700})
    context.add_cookies([{"name": "sessionid", "value": client.cookies["sessionid"].value, "url": live_server.url}])
    page, violations = context.new_page(), []
    page.on("console", lambda message: "Content Security Policy" in message.text and violations.append(message.text))

    page.goto(f"{live_server.url}/inbox/")
    page.get_by_role("link", name="First").press("Enter")
    page.get_by_role("button", name="Claim").press("Enter")
    page.get_by_text("You have claimed First").wait_for()
    page.reload()
    page.wait_for_timeout(700)  # a new page ignores clicks at first
    page.get_by_role("button", name="Pay").dblclick()
    page.get_by_role("heading", name="Second").wait_for()
    page.reload()
    assert [run.item.status for run in runs] == ["paid", "finance", "finance"]
    page.go_back()
    page.get_by_text("This work item was closed").wait_for()

    page.get_by_role("link", name="Inbox").click()
    page.get_by_role("link", name="Available").click()
    for title in ("Second", "Third"):
        page.get_by_role("checkbox", name=title).press("Space")
    page.get_by_role("button", name="Pay selected").dblclick()
    page.get_by_text("Done for 2 items").first.wait_for()
    assert [run.history.filter(kind="event").count() for run in runs] == [1, 1, 1]
    assert violations == []
