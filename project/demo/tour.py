"""The guided tour, which is printed at startup and shown on the admin index."""

from typing import NamedTuple


class TourStep(NamedTuple):
    title: str
    path: str
    instructions: str


TOUR_STEPS = [
    TourStep(
        "Book a trip",
        "/admin/travel/trip/1/change/",
        "Open its flight and its hotel, and click Confirm on each. The trip becomes Booked.",
    ),
    TourStep(
        "Unwind a trip",
        "/admin/travel/trip/2/change/",
        "Confirm the flight and refuse the hotel. The flight is cancelled and the trip Abandoned.",
    ),
    TourStep(
        "Run a race",
        "/admin/travel/trip/3/change/",
        "Confirm either the flight or the hotel. The other is cancelled.",
    ),
    TourStep(
        "Place an order",
        "/admin/orders/order/",
        "Click Place on each. The small one is fulfilled, the large one waits for two of its three reviews, and the "
        "one that is out of stock is refunded.",
    ),
    TourStep(
        "Sign a contract",
        "/admin/contracts/contract/1/change/",
        "Click Send out, then sign for both parties. Wait a minute for a reminder, or move the deadline to the past.",
    ),
    TourStep(
        "Reconcile payments",
        "/admin/sagas/schedule/orders.reconcile_payments/change/",
        "A durable function compares the orders with their payments every night. Click Run now, or backfill last week.",
    ),
    TourStep(
        "Approve expenses",
        "/inbox/",
        "Log out, and log in as maria, a manager who is not staff. Approve, or send back to erik. The large expense "
        "then needs frank from Finance. dora can reassign work.",
    ),
    TourStep(
        "Use the REST API", "/api/sagas/runs/", "The same runs and events. The OpenAPI schema is at /api/schema/."
    ),
]
