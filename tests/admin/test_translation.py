import pytest
from django.apps import apps
from django.utils import translation

from sagas.definition import registry
from sagas.models import Compensation, HistoryEntry, Join, Leg, Run
from tests.admin import factories
from tests.admin.client import Element, get_run, get_url
from tests.apps import admin_app
from tests.apps.admin_app.models import Booking, Claim
from tests.apps.admin_app.workflows import ClaimFlow
from tests.support.pseudo_locale import activate_pseudo_locale, crawl_pages, find_untranslated


def test_pages_are_translated(superuser, restore_registry):
    for name in [name for name in registry.definitions if not name.startswith("admin_app.")]:
        del registry.definitions[name]
    rows = [
        *(factories.create_tour(failure_mode=mode) for mode in ("", "undo")),
        *(factories.create_abandoned_tour(), factories.create_invoice(), factories.create_submitted_claim()),
    ]
    lists = ["inbox", "overview", Run, Leg, Join, Compensation, Claim]
    records = [*map(get_run, rows), *(model.objects.first() for model in (Leg, Join, Compensation))]
    urls = [*map(get_url, [*lists, *rows, *records]), f"{get_url('overview')}{ClaimFlow.name}/"]

    with activate_pseudo_locale():
        pages = list(crawl_pages(superuser, urls))

    assert len(pages) > len(urls)
    model_names = [model._meta.verbose_name_plural for model in apps.get_app_config("admin_app").get_models()]
    # The second is the start of an error's fingerprint, and the third an image's text in Django's own template.
    data = ["root", "ConnectionError at tests", "Search", *model_names, *rows, *Booking.objects.all()]
    # The history and the overview quote an error as it was recorded.
    data += HistoryEntry.objects.filter(kind="stuck").values_list("reason", flat=True)
    assert find_untranslated(pages, admin_app, data) == set()


def test_cause_of_stuck_undo_is_translated(superuser):
    run = get_run(factories.create_tour(failure_mode="undo"))

    with activate_pseudo_locale():
        assert "The undo of" not in run.translated_error
        assert " ".join(run.translated_error.split()) in superuser.open_page(run.item).text

    assert run.translated_error == run.error
    assert "The undo of" in run.error


@pytest.mark.parametrize("is_claim_approved", [False, True])
def test_result_of_event_is_translated(superuser, is_claim_approved):
    claim = factories.create_submitted_claim()
    page = superuser.open_page(claim)
    if is_claim_approved:
        ClaimFlow.approve.send(claim)

    with activate_pseudo_locale():
        messages = page.submit_form("Approve").find_all(".messagelist li")

    assert messages
    assert find_untranslated(messages, admin_app, [claim]) == set()


def test_text_without_translation_is_found():
    with activate_pseudo_locale():
        element = Element("p", {}, [translation.gettext("Nothing is due"), "Two legs wait"])

    assert find_untranslated([element], admin_app, []) == {"Two legs wait"}
