"""Lists what an old public API had and a new one lacks, from rustdoc's JSON of each.

An API is a set of facts, such as an item's signature or a type's traits. Adding facts breaks no
caller. Any change to a signature counts as a loss, even one that only generalises it: name such an
item with --allow.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Fact = tuple[str, str]

# The compiler has more auto traits, which stable Rust cannot name.
AUTO_TRAITS = {"Send", "Sync", "Unpin", "UnwindSafe", "RefUnwindSafe"}


def spell(value: object) -> str:
    """Writes a type or a bound without ids or module paths, which change when code moves."""
    if isinstance(value, list):
        return "[" + ", ".join(spell(item) for item in value) + "]"
    if not isinstance(value, dict):
        return str(value)
    parts = []
    for key, part in value.items():
        if key == "path":
            parts.append(part.split("::")[-1])
        elif key != "id" and part not in (None, False, []):
            parts.append(f"{key} {spell(part)}")
    return "(" + ", ".join(parts) + ")"


def is_non_exhaustive(item: Json) -> bool:
    return "non_exhaustive" in str(item["attrs"])


class Crate:
    """One crate's documented items."""

    def __init__(self, path: Path) -> None:
        document = json.loads(path.read_text())
        self.index: Json = document["index"]
        self.root = self.index[str(document["root"])]

    def items(self, ids: list[int | None]) -> list[Json]:
        """Private and hidden items are not in the index."""
        return [self.index[str(key)] for key in ids if str(key) in self.index]

    def facts(self, path: str, item: Json) -> Iterator[Fact]:
        ((kind, inner),) = item["inner"].items()
        yield path, f"is a {kind}"
        if kind == "module":
            yield from self.module_facts(path, inner)
        elif kind == "function":
            yield from function_facts(path, inner)
        elif kind in ("struct", "variant"):
            yield from self.field_facts(path, item, inner["kind"])
        elif kind == "enum":
            yield from self.variant_facts(path, item, inner)
        elif kind == "trait":
            yield from self.trait_facts(path, inner)
        elif kind == "struct_field":
            yield path, f"has the type {spell(inner)}"
        elif kind in ("type_alias", "constant", "assoc_const", "assoc_type", "static"):
            yield path, f"has the type {spell(inner['type'])}"
        if kind in ("struct", "enum", "trait", "type_alias"):
            yield path, f"has the parameters {spell(inner['generics'])}"
        if kind in ("struct", "enum"):
            for block in self.items(inner["impls"]):
                yield from self.impl_facts(path, block["inner"]["impl"])

    def module_facts(self, path: str, module: Json) -> Iterator[Fact]:
        for item in self.items(module["items"]):
            use = item["inner"].get("use")
            if use is None:
                yield from self.facts(f"{path}::{item['name']}", item)
                continue
            targets = self.items([use["id"]])
            if not targets:
                yield f"{path}::{use['name']}", "is exported from another crate"
            elif use["is_glob"]:
                yield from self.module_facts(path, targets[0]["inner"]["module"])
            else:
                yield from self.facts(f"{path}::{use['name']}", targets[0])

    def field_facts(self, path: str, item: Json, shape: Json | str) -> Iterator[Fact]:
        ids, has_private = [], False
        if isinstance(shape, dict):
            ((kind, fields),) = shape.items()
            ids = fields if kind == "tuple" else fields["fields"]
            has_private = None in ids if kind == "tuple" else fields["has_stripped_fields"]
        public = self.items(ids)
        for field in public:
            yield from self.facts(f"{path}::{field['name']}", field)
        if not has_private and not is_non_exhaustive(item):
            yield path, f"can be built from just {sorted(field['name'] for field in public)}"

    def variant_facts(self, path: str, item: Json, enum: Json) -> Iterator[Fact]:
        variants = self.items(enum["variants"])
        for variant in variants:
            yield from self.facts(f"{path}::{variant['name']}", variant)
        if not is_non_exhaustive(item):
            yield path, f"has just the variants {sorted(variant['name'] for variant in variants)}"
        if all(variant["inner"]["variant"]["kind"] == "plain" for variant in variants):
            number = 0
            for variant in variants:
                if discriminant := variant["inner"]["variant"]["discriminant"]:
                    number = int(discriminant["value"])
                yield f"{path}::{variant['name']}", f"casts to {number}"
                number += 1

    def trait_facts(self, path: str, trait: Json) -> Iterator[Fact]:
        required = []
        for member in self.items(trait["items"]):
            yield from self.facts(f"{path}::{member['name']}", member)
            if not member["inner"].get("function", {}).get("has_body"):
                required.append(member["name"])
        yield path, f"requires just {sorted(required)} and {spell(trait['bounds'])}"

    def impl_facts(self, path: str, block: Json) -> Iterator[Fact]:
        trait, bounds = block["trait"], spell(block["generics"])
        if trait is None:
            for member in self.items(block["items"]):
                yield f"{path}::{member['name']}", f"is there for {spell(block['for'])} {bounds}"
                yield from self.facts(f"{path}::{member['name']}", member)
        elif not block["is_negative"] and not block["blanket_impl"]:
            if not block["is_synthetic"] or trait["path"].split("::")[-1] in AUTO_TRAITS:
                yield path, f"implements {spell(trait)} for {spell(block['for'])} {bounds}"


def function_facts(path: str, function: Json) -> Iterator[Fact]:
    signature, header = function["sig"], function["header"]
    inputs = spell([kind for _name, kind in signature["inputs"]])
    yield path, f"takes {inputs} where {spell(function['generics'])}"
    yield path, f"returns {spell(signature['output'])}{', async' if header['is_async'] else ''}"
    if header["is_const"]:
        yield path, "is const"
    if not header["is_unsafe"]:
        yield path, "is safe"


def read_api(folder: Path, package: str) -> set[Fact]:
    name = package.replace("-", "_")
    crate = Crate(folder / f"{name}.json")
    facts = set(crate.facts(name, crate.root))
    packages = json.loads((folder / "metadata.json").read_text())["packages"]
    features = next(found["features"] for found in packages if found["name"] == package)
    facts.update((package, f"has the feature {feature}") for feature in features)
    facts.update((package, f"turns on {feature}") for feature in features.get("default", []))
    return facts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path, help="a folder of rustdoc's JSON, with metadata.json")
    parser.add_argument("new", type=Path, help="the same, for the new API")
    parser.add_argument("packages", nargs="+")
    parser.add_argument("--allow", action="append", default=[], metavar="PATH")
    arguments = parser.parse_args()

    status = 0
    for package in arguments.packages:
        old, new = read_api(arguments.old, package), read_api(arguments.new, package)
        lost = sorted(fact for fact in old - new if fact[0] not in arguments.allow)
        for path, fact in lost:
            print(f"error: no longer true: {path} {fact}")
        print(f"{package}: {len(old) - len(lost)} of {len(old)} released facts hold.")
        if lost:
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
