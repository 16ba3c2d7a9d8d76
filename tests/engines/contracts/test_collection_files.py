"""Loading collections and records from files."""

import pytest

from ninelives.engines.contracts.errors import ContractError
from ninelives.engines.contracts.folder import load_collection, load_record

HEADER = "---\nkind: mdbase.contract\ncontract_type: record\nid: shop.item\nversion: 1.0.0\n"
INLINE_CONTRACT = (
    HEADER + "record_schema: {dialect: json-schema-2020-12, value: {title: Größe}}\n---\nText\n"
)


def make_contract_with_ref(reference):
    return HEADER + f"record_schema: {{dialect: json-schema-2020-12, ref: '{reference}'}}\n---\n"


@pytest.fixture
def load_digest(tmp_path):
    root = tmp_path / "my notes é"
    (root / "_contracts" / "shop").mkdir(parents=True)
    (root / "schemas.json").write_text('{"item": {"title": "Größe"}}', encoding="utf-8")
    (root / "_contracts" / "._item.md").write_bytes(b"\x00\x05\x16\x07")
    (tmp_path / "outside.json").write_text("{}")

    def load_digest(text):
        (root / "_contracts" / "shop" / "item.md").write_bytes(text.encode())
        return load_collection(root).contracts.resolve_requirement("shop.item", "1.0.0").digest

    return load_digest


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + INLINE_CONTRACT,
        INLINE_CONTRACT.replace("\n", "\r\n"),
        "\n\n" + INLINE_CONTRACT.replace("\n", "  \n\n"),
        INLINE_CONTRACT.removesuffix("\nText\n"),
        INLINE_CONTRACT + "---\nmore: text\n",
        make_contract_with_ref("../../schemas.json#/item"),
    ],
)
def test_equivalent_contract_files_have_equal_digests(load_digest, text):
    assert load_digest(text) == load_digest(INLINE_CONTRACT)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# No frontmatter\n", "no frontmatter"),
        (HEADER, "no frontmatter"),
        ("---\n- a\n---\n", "not a mapping"),
        (HEADER + "\tname: x\n---\n", "line 6"),
        (HEADER + "id: shop.other\n---\n", "line 6 repeats the key 'id'"),
        (HEADER + "x-a: " + "[" * 500 + "\n---\n", "levels deep"),
        (HEADER + "x-a: &a [*a, *a, *a]\n---\n", "values"),
        (HEADER + "x-a: !!python/name:os.getpid\n---\n", "the tag"),
        (HEADER + "x-a: !!bool maybe\n---\n", "the tag"),
        (make_contract_with_ref("../../../outside.json"), "inside the collection"),
        (make_contract_with_ref("urn:shop:item"), "inside the collection"),
        (make_contract_with_ref("absent.json"), "No such file"),
        (make_contract_with_ref("../../schemas.json#/other"), "names no schema"),
    ],
    ids=lambda value: value[-20:],
)
def test_invalid_file_error_names_the_path_and_cause(load_digest, text, cause):
    with pytest.raises(ContractError, match=rf"item\.md: .*{cause}") as raised:
        load_digest(text)
    assert raised.value.code == "invalid_data_contract"


def test_load_record_resolves_scalars_by_yaml_1_2(tmp_path):
    path = tmp_path / "record.md"
    path.write_text("---\nv: [no, 2024-01-02, 10:30, 010, 0x10, 1e3, true, ~, '1']\n200: ok\n---\n")
    assert load_record(path) == {
        "v": ["no", "2024-01-02", "10:30", 10, 16, 1000.0, True, None, "1"],
        "200": "ok",
    }


def test_load_collection_rejects_directory_without_contracts(tmp_path):
    with pytest.raises(ContractError, match="_contracts") as raised:
        load_collection(tmp_path)
    assert raised.value.code == "data_contract_not_found"
