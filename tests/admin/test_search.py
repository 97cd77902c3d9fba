import pytest

from sagas.access import search
from tests.admin.client import get_run
from tests.admin.factories import create_draft_claim, create_tour
from tests.apps.admin_app.admin import TeamAdmin
from tests.apps.admin_app.models import Booking, Claim


@pytest.fixture(params=["run", "inbox"])
def find_titles(request, clerk):
    def search_page(term):
        page = clerk.open_page(request.param, q=term)
        return sorted(page.get_texts(".field-render_row a") + page.get_texts(".sagas-inbox tbody th a"))

    return search_page


def test_row_is_found_by_name_key_and_run_id(find_titles):
    claim = create_draft_claim("Taxi to Zürich")
    create_draft_claim("Train"), create_draft_claim("Taxi to Zürich", team="south")
    for term in ("ZÜRICH taxi", f" {claim.pk} ", get_run(claim).id):
        assert find_titles(term) == ["Taxi to Zürich"]
    assert find_titles("%") == find_titles("taxi train") == []


def test_other_fields_are_searched_only_if_they_are_search_fields(find_titles, monkeypatch):
    create_draft_claim("Taxi", notes="airport"), create_draft_claim("Hidden", notes="airport", team="south")
    assert find_titles("airport") == []
    monkeypatch.setattr(TeamAdmin, "get_search_fields", lambda self, request: ["notes"] * (self.model is Claim))
    assert find_titles("airport") == ["Taxi"]


def test_older_row_is_found_by_name_with_constant_words_and_related_fields(find_titles, monkeypatch):
    monkeypatch.setattr(search, "MAX_ROW_COUNT", 3)
    monkeypatch.setattr(Booking, "__str__", lambda booking: f"Reservation: {booking.title[:5]}, {booking.tour}")
    create_tour("Lakes"), create_tour("Alps")
    Booking.objects.filter(title__startswith="Hotel").update(title="Hotel")
    assert find_titles("Reservation: hotel, lakes") == ["Reservation: Hotel, Lakes"]


def test_preselection_does_not_reveal_fields_outside_the_name(find_titles, monkeypatch):
    monkeypatch.setattr(search, "MAX_ROW_COUNT", 1)
    create_draft_claim("Taxi", notes="secret"), create_draft_claim("Train")
    assert (find_titles("taxi"), find_titles("secret")) == (["Taxi"], [])


@pytest.mark.parametrize("name", ["run", "inbox"])
def test_truncated_search_says_so(clerk, monkeypatch, name):
    monkeypatch.setattr(search, "MAX_ROW_COUNT", 1)
    create_draft_claim("Taxi A"), create_draft_claim("Taxi B"), create_draft_claim("Taxi C")
    assert "only the newest" in clerk.open_page(name, q="taxi").text
    assert "only the newest" not in clerk.open_page(name, q="taxi b").text
