"""A program, a command line or a dashboard that works with a release keeps working."""

import pytest

from tests.support import surface


def test_every_public_name_flag_setting_and_metric_is_still_there():
    surface.check("tierd")


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        ("def m:f(a, b=1, *, c=None)", False),
        ("def m:f(a, b=1, d=2, *, e=3, c=None)", False),
        ("def m:f(a=0, b=1, *args, c=None, **named)", False),
        ("def m:g(a, b=1, *, c=None)", True),
        ("def m:f async(a, b=1, *, c=None)", True),
        ("def m:f(a, b=1)", True),
        ("def m:f(x, b=1, *, c=None)", True),
        ("def m:f(a, b=2, *, c=None)", True),
        ("def m:f(a, b, *, c=None)", True),
        ("def m:f(a, *, b=1, c=None)", True),
        ("def m:f(a, /, b=1, *, c=None)", True),
        ("def m:f(a, d=2, b=1, *, c=None)", True),
        ("def m:f(a, b=1, *, c=None, d)", True),
    ],
)
def test_check_of_a_signature_fails_for_changes_and_passes_for_additions(now, breaks):
    assert bool(surface.broken(["def m:f(a, b=1, *, c=None)"], [now])) == breaks


def test_check_names_the_line_that_is_gone_and_lets_new_ones_through():
    known = ["flag tierd put --json", "variable TIERD_POD"]
    assert surface.broken(known, ["variable TIERD_POD", "variable TIERD_NEW"]) == known[:1]
