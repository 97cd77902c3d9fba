import pytest

from tests.admin.client import get_status
from tests.admin.factories import create_submitted_claim
from tests.apps.admin_app.models import Claim

pytestmark = pytest.mark.urls("tests.admin.sites")


def test_mixin_works_on_site_without_section_and_keeps_custom_template(clerk):
    one, two = create_submitted_claim(), create_submitted_claim()
    page = clerk.open_page(one, "plain")
    assert "The site's own notice" in page.text
    assert "Run details" not in page.text
    assert page.submit_form("Reject").submit_form("Reject", reason="No receipt").url == page.url
    clerk.open_page(Claim, "plain").run_action("Approve", [two]).submit_form("Approve")
    assert (get_status(one), get_status(two)) == ("rejected", "approved")


def test_section_on_another_site_links_only_within_that_site(superuser):
    claim = create_submitted_claim()
    run_page = superuser.open_page(claim, "full").follow_link("Run details and history")
    for page in [run_page, *(superuser.open_page(name, "full") for name in ("inbox", "overview", "run", "leg"))]:
        links = [link.attrs["href"] for link in page.find_all("#main a")]
        assert {link.split("/")[1] for link in links if link.startswith("/")} == {"full"}
    run_page.submit_form("Cancel run").submit_form("Cancel run", reason="Sent twice")
    assert get_status(claim) == "withdrawn"
