from sagas.admin import offers
from tests.admin.client import StaffClient
from tests.apps.admin_app.models import Parcel
from tests.apps.admin_app.workflows import PaymentFlow


def test_event_with_row_permission_is_offered_only_if_some_row_may_permit_it(db, monkeypatch):
    owner, viewer = StaffClient("owner", "view_parcel"), StaffClient("viewer", "view_parcel")
    PaymentFlow.start(Parcel.objects.create(name="owner", stage=1))

    def is_offered(staff):
        return any("Pay" in label for label in staff.open_page(Parcel).get_texts("option"))

    assert (is_offered(owner), is_offered(viewer)) == (True, False)
    monkeypatch.setattr(offers, "MAX_ROW_COUNT", 0)
    assert is_offered(viewer)
