import pytest

from sagas.access import inbox as inbox_access
from sagas.admin import inbox
from tests.admin.factories import create_draft_claim, create_submitted_claim, create_tour
from tests.apps.admin_app.models import Claim
from tests.apps.admin_app.workflows import ClaimFlow


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(inbox, "PAGE_SIZE", 2)


def get_titles(page):
    return page.get_texts(".sagas-inbox tbody th a")


def test_filters_select_workflow_or_state_and_count_entries(clerk):
    create_draft_claim("Draft"), create_submitted_claim("Submitted"), create_tour()
    page = clerk.open_page("inbox")
    assert page.get_texts("#inbox-count") == ["5 items"]
    assert get_titles(page.submit_form("Apply", show="admin_app.ClaimFlow/")) == ["Draft", "Submitted"]
    page = page.submit_form("Apply", show="admin_app.ClaimFlow/review")
    assert (get_titles(page), page.get_texts("#inbox-count")) == (["Submitted"], ["1 item"])
    page = page.submit_form("Apply", show="admin_app.ClaimFlow/review", q="draft")
    assert page.get_texts(".sagas-empty") == ["Nothing in your inbox matches this search or filter."]


@pytest.mark.parametrize("query", [{"show": "admin_app.ClaimFlow/paid"}, {"q": "\0"}, {"until": "?"}])
def test_invalid_parameter_shows_first_page_with_warning(clerk, query):
    create_draft_claim()
    page = clerk.open_page("inbox", **query)
    assert (get_titles(page), "is invalid" in page.messages) == (["Taxi"], True)


def test_count_is_marked_when_capped(clerk, small_pages, monkeypatch):
    monkeypatch.setattr(inbox, "MAX_COUNT", 3)
    for title in "ABCD":
        create_draft_claim(title)
    assert clerk.open_page("inbox").get_texts("#inbox-count") == ["3+ items"]


def test_identical_titles_are_distinguished_by_key(clerk):
    claims = [create_draft_claim(), create_draft_claim()]
    captions = clerk.open_page("inbox").get_texts(".sagas-inbox .sagas-caption")
    assert [caption.partition(",")[0] for caption in captions] == [f"Claim {claim.pk}" for claim in claims]


def test_previous_page_reverses_next_page_and_keeps_search(clerk, small_pages):
    for title in "ABCDEFG":
        create_draft_claim(f"Taxi {title}"), create_submitted_claim("Train")
    for query in ({"q": "taxi"}, {"show": "admin_app.ClaimFlow/draft"}):
        page, pages = clerk.open_page("inbox", **query), []
        for link in ["Next page"] * 3 + ["Previous page"] * 3:
            page = page.follow_link(link)
            pages.append("".join(title[-1] for title in get_titles(page)))
        assert pages == ["CD", "EF", "G", "EF", "CD", "AB"]
        assert "Previous page" not in page.text


def test_event_returns_to_same_page_and_emptied_page_leads_to_previous_page(clerk, small_pages):
    for title in "ABCDEF":
        create_draft_claim(title)
    page = clerk.open_page("inbox", show="admin_app.ClaimFlow/draft").follow_link("Next page").follow_link("Next page")
    page = page.submit_form("Submit")
    assert get_titles(page) == ["F"]
    page = page.submit_form("Submit")
    assert (get_titles(page), "was sent" in page.messages) == (["C", "D"], True)


def test_entry_is_found_after_1200_runs_of_other_users(clerk, monkeypatch):
    permission = lambda claim, user: claim.title == user.username  # noqa: E731
    for event in ClaimFlow.workflow_definition.events.values():
        monkeypatch.setattr(event, "permission", permission)
    Claim.objects.bulk_create(Claim(title="other") for _ in range(1200))
    ClaimFlow.start_many(Claim.objects.all())
    create_draft_claim("clerk")
    page = clerk.open_page("inbox")
    assert (get_titles(page), page.get_texts("#inbox-count")) == (["clerk"], ["1 item"])

    monkeypatch.setattr(inbox_access, "READ_AHEAD", 200)
    page = clerk.open_page("inbox")
    assert "Nothing is waiting" not in page.text
    while not get_titles(page):
        page = page.follow_link("Next page")
    assert get_titles(page) == ["clerk"]
