"""A confirmation says what will follow, and the page then says what is pending."""

from sagas import cancel
from sagas.models import Run
from tests.admin.client import get_run, get_status
from tests.admin.factories import create_invoice, create_submitted_claim, create_tour, get_booking, settle_until_stuck
from tests.admin.test_bulk_events import get_results
from tests.apps.admin_app import workflows
from tests.apps.admin_app.models import Booking, Tour


def get_warnings(page):
    return " ".join(page.get_texts(".sagas-form .sagas-banner"))


def test_restart_and_skip_undo_warn_of_second_charge(operator):
    run = get_run(create_invoice("refund"))
    form = operator.open_page(run).submit_form("Restart")
    assert form.get_texts(".sagas-consequence") == [
        "This finished work is undone: “notice”, “payment”.",
        "The run then repeats “payment”, “notice”. If an undo is skipped, that work takes effect twice.",
    ]
    details = form.submit_form("Restart", reason="Wrong amount").get_details("#summary")
    assert details["Waiting for"] == "The undo of “notice” Pending The undo of “payment” Pending"
    assert details["Then"] == "The work of “Charging” starts"
    settle_until_stuck()
    form = operator.open_page(run).submit_form("Skip undo")
    assert "starts “Charging” again and repeats “payment”, which takes effect a second time" in get_warnings(form)
    workflows.attempts.clear()
    form.submit_form("Skip undo", reason="Refunded by hand")
    settle_until_stuck()
    assert "charge" in dict(workflows.attempts)


def test_cancel_and_retry_warn_of_activity_with_unknown_outcome(operator):
    run = get_run(create_invoice("charge"))
    form = operator.open_page(run).submit_form("Cancel run")
    assert "The outcome of “payment” is unknown. The run stays stuck" in get_warnings(form)
    page = form.submit_form("Cancel run", reason="Customer withdrew")
    assert "payment Activity Outcome unknown Cancellation pending" in page.get_details("#summary")["Waiting for"]
    bulk_form = operator.open_page(Run).run_action("Retry", [run])
    for text in (get_warnings(page.submit_form(name)) for name in ("Retry", "Retry activity")):
        assert "so it may take effect. If it does, it is then undone by refund_card." in text
        assert get_results(bulk_form) == {"Invoice 7": f"Ready {text}"}
    assert "1 row has a warning" in get_warnings(bulk_form)


def test_cancel_of_child_names_parent_only_if_it_is_visible(operator):
    run = get_run(get_booking(create_tour(), "Hotel"))
    assert get_warnings(operator.open_page(run).submit_form("Cancel run")).startswith("Lakes is waiting for this run.")
    Tour.objects.update(team="south")
    assert get_warnings(operator.open_page(run).submit_form("Cancel run")).startswith("Another run is waiting")


def test_event_that_ends_in_failure_requires_confirmation(clerk):
    hotel = get_booking(create_tour(), "Hotel")
    form = clerk.open_page(hotel).submit_form("Refuse")
    assert get_status(hotel) == "pending"
    assert "The run ends in the state “Refused”. This is final." in form.text
    assert get_warnings(form).startswith("Lakes is waiting for this run.")
    assert "Lakes is waiting" in get_results(clerk.open_page(Booking).run_action("Refuse", [hotel]))["Hotel for Lakes"]
    form.submit_form("Refuse")
    assert get_status(hotel) == "refused"
    assert clerk.get(form.url).get_texts(".sagas-notice") == [
        "“Refuse” has already been sent to Hotel for Lakes, by clerk."
    ]


def test_restart_lists_repeated_steps_before_first_attempt(operator):
    form = operator.open_page(get_run(create_tour())).submit_form("Restart")
    assert "would be repeated: “make-coach”, “make-hotel”, “make-guide”." in get_warnings(form)


def test_preview_of_bulk_restart_matches_its_outcome(operator):
    runs = [get_run(create_tour()), get_run(create_submitted_claim()), get_run(create_submitted_claim("Ended"))]
    cancel(runs[-1])
    form = operator.open_page(Run).run_action("Restart", runs)
    assert "This applies to 1 of the 3" in form.text
    assert "This applies to 2 of the 3" in form.submit_form("Restart", force="on").text
    outcome = get_results(form.submit_form("Restart", reason="New code"))
    predicted = {
        name: text.replace("Will be skipped", "Skipped").replace("Ready", "Accepted")
        for name, text in get_results(form).items()
    }
    assert outcome == predicted
    assert outcome["Lakes"].endswith("Select “Repeat finished steps” to restart it anyway.")
