from tests.support import surface


def test_adapter_keeps_its_public_names_options_and_metrics():
    surface.check("sglang")
