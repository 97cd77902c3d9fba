from django import template

from project.demo.tour import TOUR_STEPS, TourStep

register = template.Library()


@register.simple_tag
def get_tour_steps() -> list[TourStep]:
    return TOUR_STEPS
