import json

from padless.files.strict_json import to_json


def test_a_number_that_is_not_finite_is_null():
    figures = {"loss": float("nan"), "norms": (float("inf"), -float("inf"), 1e-05), "note": "NaN"}
    assert to_json(figures) == '{"loss": null, "norms": [null, null, 1e-05], "note": "NaN"}'


def test_any_file_name_is_written_in_ascii():
    name = "caf\udce9/東.txt"  # As Python decodes a name that is not UTF-8.
    assert json.loads(to_json({name: name}).encode("ascii")) == {name: name}
