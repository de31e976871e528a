import pytest

from fedlightning.errors import UserError
from fedlightning.tables.schema import load_schema, shipped_schemas


def test_shipped_schemas_say_where_their_files_are_published():
    names = ["cicddos2019", "edge_iiotset", "kdd", "nsl_kdd", "scada_gas", "scada_water", "toniot"]
    assert shipped_schemas() == names
    for schema in map(load_schema, names):
        assert "published at https://" in schema.wants
        assert schema.classes
        assert all(schema.drop.values())


def test_yaml_does_not_reinterpret_names(tmp_path):
    (tmp_path / "s.yaml").write_text("label: on\nclasses: {no: [010, 1.10], yes: true}")
    schema = load_schema(str(tmp_path / "s.yaml"))
    assert (schema.label, schema.classes) == ("on", {"no": ["010", "1.10"], "yes": ["true"]})


def test_extends_keeps_the_keys_left_unsaid(tmp_path):
    (tmp_path / "s.yaml").write_text("extends: toniot\nclasses: [a, b]")
    schema = load_schema(str(tmp_path / "s.yaml"))
    assert (schema.label, list(schema.classes), "src_ip" in schema.drop) == ("type", ["a", "b"], True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no label"),
        ("- a", "names no label"),
        ("label: [", "as YAML"),
        ("label: a\ndorp: {}", "'dorp' is no key.*Use 'drop'"),
        ("label: a\ndrop: [b]", "write `drop` in the form"),
        ("label: a\nclasses: {x: [[y]]}", "write `classes`"),
        ("label: [a]", "write `label`"),
        ("extends: [kdd]", "set `extends`"),
    ],
)
def test_a_bad_schema_is_named_with_the_cause(tmp_path, text, message):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(UserError, match=rf"s\.yaml.*{message}"):
        load_schema(str(tmp_path / "s.yaml"))
