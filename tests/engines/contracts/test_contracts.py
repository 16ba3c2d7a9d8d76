"""Contracts, types and projection, in memory."""

import json
import pickle
import socket

import pytest

from ninelives.engines.contracts.collection import Collection
from ninelives.engines.contracts.contract import parse_contract
from ninelives.engines.contracts.errors import ContractError
from ninelives.engines.contracts.values import MAX_DEPTH, compute_digest, copy_json

TEXT = {"type": "string"}


def wrap_schema(schema):
    return {"dialect": "json-schema-2020-12", "value": schema}


def make_record_schema(required=(), **properties):
    return wrap_schema({"type": "object", "required": list(required), "properties": properties})


def make_contract(**changes):
    base = {"kind": "mdbase.contract", "contract_type": "record", "id": "shop.item"}
    schema = make_record_schema(
        ["name"], name=TEXT, size={"properties": {"cm": {"type": "integer"}}}
    )
    merged = base | {"version": "1.0.0", "record_schema": schema} | changes
    return {key: value for key, value in merged.items() if value is not None}


def make_entry(**changes):
    return {"contract": "shop.item", "version": "1.0.0", "fields": {"name": "label"}} | changes


def make_book_type(*implements, **changes):
    schema = make_record_schema(label=TEXT, height={}, tags={"items": TEXT}, **{"a/b": TEXT})
    base = {"kind": "mdbase.type", "name": "book", "schema": schema}
    return base | {"implements": list(implements)} | changes


def project_book(record, record_type=None, frontmatter=None):
    collection = Collection()
    collection.add_contract(frontmatter or make_contract())
    collection.add_type(record_type or make_book_type(make_entry()))
    return collection.project({"type": "book"} | record, "shop.item", "1.0.0")


def get_error_code(function, *args):
    with pytest.raises(ContractError) as raised:
        function(*args)
    return raised.value.code


def test_digest_matches_the_standard_vector(shared):
    catalog = json.loads((shared / "testbed-0.1.0/fixtures/catalog.json").read_text())
    assert parse_contract(catalog["fixtures"]["contract.example-note"]["value"]).digest == (
        "sha256:4352c33bc7788cdd1add97341b3899705b850c42ee82f448c45d34b55ef218c3"
    )


def test_digest_ignores_only_name_description_and_extensions():
    base_digest = parse_contract(make_contract()).digest
    assert (
        parse_contract(make_contract(name="N", description="D", **{"x-own": 1})).digest
        == base_digest
    )
    for change in [{"version": "1.0.1"}, {"id": "a.b"}, {"binding_schema": wrap_schema({})}]:
        assert parse_contract(make_contract(**change)).digest != base_digest


def test_digest_treats_numbers_as_doubles():
    assert compute_digest([1.0, 2**60]) == compute_digest([1, float(2**60)])


@pytest.mark.parametrize(
    "changes",
    [
        {"id": "single"},
        {"id": "shop.item\n"},
        {"version": "1.0"},
        {"record_schema": None},
        {"data_schema": wrap_schema({})},
        {"behavior": {}},
        {"colour": "red"},
        {"record_schema": wrap_schema({"type": "thing"})},
        {"record_schema": wrap_schema({"$ref": "#/$defs/missing"})},
        {"record_schema": wrap_schema({"maximum": float("nan")})},
        {"record_schema": wrap_schema({"maximum": 10**400})},
        {"record_schema": {"dialect": "json-schema-2020-12"}},
        {"record_schema": {"dialect": "json-schema-2020-12", "ref": "item.json"}},
        {"record_schema": wrap_schema({}) | {"ref": "item.json"}},
    ],
)
def test_parse_contract_rejects_malformed_frontmatter(changes):
    assert get_error_code(parse_contract, make_contract(**changes)) == "invalid_data_contract"


@pytest.mark.parametrize("keyword", ["$ref", "$dynamicRef"])
def test_external_schema_reference_is_rejected_without_fetching(keyword, tmp_path):
    (tmp_path / "s.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for uri in [
            f"http://127.0.0.1:{server.getsockname()[1]}/s",
            (tmp_path / "s.json").as_uri(),
        ]:
            frontmatter = make_contract(record_schema=wrap_schema({keyword: uri}))
            assert get_error_code(parse_contract, frontmatter) == "invalid_data_contract"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("format_name", "valid", "invalid"),
    [
        ("date-time", "2024-02-29T10:00:00+01:00", "2024-02-29T10:00:00"),
        ("date", "2024-02-29", "2023-02-29"),
        ("time", "10:00:00Z", "25:00:00Z"),
    ],
)
def test_project_enforces_string_formats(format_name, valid, invalid):
    format_contract = make_contract(record_schema=make_record_schema(name={"format": format_name}))
    assert project_book({"label": valid}, None, format_contract) == {"name": valid}
    assert (
        get_error_code(project_book, {"label": invalid}, None, format_contract)
        == "data_contract_record_invalid"
    )


def test_add_contract_accepts_new_version_and_rejects_changed_digest():
    collection = Collection()
    for frontmatter in [
        make_contract(),
        make_contract(name="again"),
        make_contract(version="2.0.0"),
    ]:
        collection.add_contract(frontmatter)
    assert [contract.version for contract in collection.contracts] == ["1.0.0", "2.0.0"]
    conflicting = make_contract(record_schema=wrap_schema({}))
    assert get_error_code(collection.add_contract, conflicting) == "data_contract_conflict"


def test_project_returns_only_mapped_fields():
    nested = make_book_type(make_entry(fields={"name": "/a~1b", "size.cm": "height"}))
    assert project_book({"a/b": "x", "height": 3, "label": "no"}, nested) == {
        "name": "x",
        "size": {"cm": 3},
    }
    assert project_book({"a/b": "x"}, nested) == {"name": "x"}
    assert project_book(
        {"tags": ["p", "q"]}, make_book_type(make_entry(fields={"name": "/tags/1"}))
    ) == {"name": "q"}


def test_read_defaults_fill_missing_fields_but_not_null():
    untyped_contract = make_contract(record_schema=make_record_schema(name={}))
    defaulted = make_book_type(
        make_entry(fields={"name": "height"}), collection={"read_defaults": {"height": 7}}
    )
    assert project_book({}, defaulted, untyped_contract) == {"name": 7}
    assert project_book({"height": None}, defaulted, untyped_contract) == {"name": None}


def test_field_mapping_follows_local_references():
    shape = {"required": ["name"], "properties": {"name": TEXT}}
    ref_contract = make_contract(
        record_schema=wrap_schema({"$defs": {"s": shape}, "$ref": "#/$defs/s"})
    )
    assert project_book({"label": "x"}, None, ref_contract) == {"name": "x"}
    assert (
        get_error_code(project_book, {}, make_book_type(make_entry(fields={})), ref_contract)
        == "data_contract_field_invalid"
    )


@pytest.mark.parametrize(
    ("record_type", "code"),
    [
        (make_book_type(make_entry(contract="shop.other")), "data_contract_not_found"),
        (make_book_type(make_entry(version="1.1.0")), "data_contract_version_mismatch"),
        (make_book_type(make_entry(version="^1.1.0")), "data_contract_version_mismatch"),
        (make_book_type(make_entry(version="1.x")), "invalid_data_contract"),
        (make_book_type(make_entry(), make_entry(version="^1.0.0")), "invalid_data_contract"),
        (make_book_type(make_entry(), make_entry()), "invalid_data_contract"),
        (make_book_type(make_entry(binding={"a": 1})), "data_contract_binding_invalid"),
        (make_book_type(make_entry(fields={})), "data_contract_field_invalid"),
        (make_book_type(make_entry(fields={"label": "name"})), "data_contract_field_invalid"),
        (make_book_type(make_entry(fields={"name": "missing"})), "data_contract_field_invalid"),
        (make_book_type(make_entry(fields={"name": "tags[]"})), "data_contract_field_invalid"),
        (
            make_book_type(make_entry(fields={"name": "label", "/name": "height"})),
            "data_contract_field_invalid",
        ),
        (make_book_type(), "data_contract_not_found"),
        (make_book_type(make_entry(), name="novel"), "data_contract_not_found"),
    ],
)
def test_invalid_implements_entry_raises_its_error_code(record_type, code):
    assert get_error_code(project_book, {"label": "x"}, record_type) == code


@pytest.mark.parametrize("type_index", [1, 2, 4])
def test_implements_resolves_to_the_highest_match_in_any_load_order(type_index):
    collection = Collection()
    for index, version in enumerate(["1.0.0", "1.10.0", "1.9.0", "2.0.0"], 1):
        collection.add_contract(make_contract(version=version))
        if index == type_index:
            collection.add_type(make_book_type(make_entry(version="^1.0.0")))
    record = {"type": "book", "label": "x"}
    for requirement in "1.10.0", "^1.0.0", ">=1.0.0":
        assert collection.project(record, "shop.item", requirement) == {"name": "x"}
    for requirement in "1.9.0", "^2.0.0", "1.x":
        code = get_error_code(collection.project, record, "shop.item", requirement)
        assert code == "data_contract_version_mismatch"


def test_contract_that_invalidates_a_type_is_not_added():
    collection = Collection()
    collection.add_contract(make_contract())
    collection.add_type(make_book_type(make_entry(version="^1.0.0")))
    stricter = make_contract(
        version="1.1.0", record_schema=make_record_schema(["isbn"], name=TEXT, isbn=TEXT)
    )
    assert get_error_code(collection.add_contract, stricter) == "data_contract_field_invalid"
    assert [contract.version for contract in collection.contracts] == ["1.0.0"]
    assert collection.project({"type": "book", "label": "x"}, "shop.item", "1.0.0") == {"name": "x"}


def test_type_sections_without_effect_on_views_are_accepted():
    settings = {"merge": {"tags": "union"}, "path": {"pattern": "{label}.md", "fields": ["label"]}}
    assert project_book(
        {"label": "x"}, make_book_type(make_entry(), collection=settings, migrations=[])
    ) == {"name": "x"}


def test_binding_must_match_binding_schema():
    bound = make_contract(binding_schema=make_record_schema(["shelf"]))
    assert project_book(
        {"label": "x"}, make_book_type(make_entry(binding={"shelf": 1})), bound
    ) == {"name": "x"}
    assert (
        get_error_code(project_book, {"label": "x"}, None, bound) == "data_contract_binding_invalid"
    )


@pytest.mark.parametrize("record", [{}, {"label": 1}, {"label": "x", "type": None}])
def test_project_rejects_invalid_record(record):
    assert get_error_code(project_book, record) == "data_contract_record_invalid"


def test_contract_and_error_survive_pickling():
    copy = pickle.loads(pickle.dumps(parse_contract(make_contract())))
    assert copy.find_violation("record_schema", {}) == '"name" is a required property'
    error = pickle.loads(pickle.dumps(ContractError("data_contract_conflict", "why")))
    assert str(error) == "data_contract_conflict: why"


def test_copy_json_rejects_deep_cyclic_and_non_json_values():
    deep = json.loads("[" * MAX_DEPTH + "]" * MAX_DEPTH)
    assert copy_json(deep) == deep
    cycle = []
    cycle += [cycle, cycle]
    for value, cause in [([deep], "levels deep"), (cycle, "values"), ({1}, "not JSON")]:
        with pytest.raises(ValueError, match=cause):
            copy_json(value)
