"""Finds what in an archive's JSON could run code.

Beyond unpickling, torch evaluates sizes and guards as Python, pastes names into generated source, looks operators up as
attributes, and imports modules that tree specs name. Each is held to what ordinary exports contain.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

FUNCTIONS = frozenset(
    """Symbol Integer Float Rational Add Mul Pow Max Min Abs Mod And Or Not floor ceiling ExprCondPair Piecewise
    Equality Unequality LessThan StrictLessThan GreaterThan StrictGreaterThan Eq Ne Le Lt Ge Gt
    FloorDiv CeilDiv CleanDiv PythonMod ModularIndexing Where Identity PowByNatural FloatPow FloatTrueDiv IntTrueDiv
    CeilToInt FloorToInt TruncToInt TruncToFloat RoundToInt RoundDecimal ToFloat OpaqueUnaryFn_sqrt
    IsNonOverlappingAndDenseIndicator cast_symbool_to_symint_guardless max min abs round int float""".split()  # noqa: SIM905
)
METHOD = re.compile(r"L\[.*\.(size|stride|storage_offset)|math\.(ceil|floor|trunc|sqrt|isnan|inf)|torch\._?sym_\w+")
SYMBOL = re.compile(r"(s|u|zf|zuf)\d+|true|false|oo|int_oo|inf|L|math|torch")
SYNTAX = (
    ast.Expression,
    ast.BoolOp,
    ast.BinOp,
    ast.UnaryOp,
    ast.Compare,
    ast.IfExp,
    ast.Subscript,
    ast.keyword,
    ast.Tuple,
)
SYNTAX_PARTS = ast.boolop, ast.operator, ast.unaryop, ast.cmpop, ast.Load
MAX_EXPRESSION, MAX_EXPONENT = 20_000, 8
OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims|export|quantized_decomposed)\.(?!from_file\.|save\.)\w+\.(?!__|_op\b|op\b)\w+"
    r"|torch\.ops\.attnrewrite\.stored_attention\.default"
    r"|torch\.ops\.higher_order\.(cond|map_impl|while_loop|scan|associative_scan|flex_attention|invoke_subgraph"
    r"|wrap_with_autocast|wrap_with_set_grad_enabled|auto_functionalized|auto_functionalized_v2|out_dtype)"
    r"|torch\._functorch\.predispatch\.(_(add|remove)_batch_dim|_vmap_(in|de)crement_nesting|lazy_load_decompositions)"
    r"|_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|eq|ne|lt|le|gt|ge|and_|or_|[lr]shift)"
    r"|math\.(ceil|floor|trunc|sqrt)|torch\._?sym_\w+",
    re.ASCII,
)
IDENTIFIER, TEXT = re.compile(r"\w*"), re.compile(r"[^'\"\\\x00-\x1f]*")
IDENTIFIERS = {"name", "as_name", "forward_arg_names", "user_input_name"}
EVALUATED = {"expr_str", "guards_code", "target", "as_operator", "in_spec", "out_spec", "path_name"}
# The file chooses the keys of these, so they say nothing of what stands under them.
MAPS = re.compile(r"\w+_values|config|range_constraints|treespec_namedtuple_fields|as_string_to_argument|opset_version")


def hazards(data: Any, key: str = "", parent: str = "") -> Iterator[str]:
    """`data` stands under the name `key`, and that under `parent`."""
    if key == "use_pickle" and data is not False:
        yield "a pickled tensor"
    elif isinstance(data, list):
        for item in data:
            yield from hazards(item, key, parent)
    elif isinstance(data, str):
        if found := _in_text(data, key):
            yield f"{found}, {data[:60]!r}"
    elif key in EVALUATED:
        yield f"a {key} that is no text"
    elif isinstance(data, dict) and not _is_only_quoted(data, key, parent):
        for name, item in data.items():
            yield from hazards(name, "expr_str" if key == "range_constraints" else "")
            yield from hazards(item, "" if MAPS.fullmatch(key) else name, key)


def _is_only_quoted(data: dict[str, Any], key: str, parent: str) -> bool:
    """Stack traces and the text that an operator takes reach no source, except through `repr`."""
    if (key, parent) == ("arg", "inputs"):
        return data.keys() <= {"as_string", "as_strings"}
    return key == "metadata" and all(isinstance(x, str) for x in data.values())


def _in_text(text: str, key: str) -> str | None:
    if key in ("expr_str", "guards_code"):
        return None if _is_arithmetic(text, key == "guards_code") else "a size or guard that is more than arithmetic"
    if key in ("target", "as_operator"):
        return None if OPERATOR.fullmatch(text) else "a call that is not one of PyTorch's plain operators"
    if key in ("in_spec", "out_spec"):
        tree = json.loads(text)[1]
        plain = _is_plain_tree(tree) and (key == "out_spec" or _has_plain_keywords(tree))
        return None if plain else "inputs or outputs whose structure names code"
    if key == "path_name":
        return None if re.fullmatch(r"(weight|tensor)_\d+", text) else "a pickled object"
    return None if (IDENTIFIER if key in IDENTIFIERS else TEXT).fullmatch(text) else "a name or text that is not plain"


def _is_arithmetic(text: str, guard: bool) -> bool:
    try:
        nodes = list(ast.walk(ast.parse(text, mode="eval"))) if len(text) <= MAX_EXPRESSION else None
    except (SyntaxError, ValueError):
        return False
    if not nodes or not TEXT.fullmatch(text.replace("'", "")) or "#" in text:
        return False
    # SymPy evaluates strings once more, so they may only name symbols and spell numbers.
    spelled = [
        x.args[0] for x in nodes if isinstance(x, ast.Call) and x.args and ast.unparse(x.func) in ("Symbol", "Float")
    ]
    powers = [x for x in map(_power, nodes) if x]
    return all(_is_harmless(x, guard, x in spelled) for x in nodes) and all(map(_is_small_power, powers))


def _is_harmless(node: ast.AST, guard: bool, spelled: bool) -> bool:
    match node:
        case ast.Call(func=ast.Name(id=name)):
            return name in FUNCTIONS
        case ast.Call(func=function):
            return guard and bool(METHOD.fullmatch(ast.unparse(function)))
        case ast.Name(id=name):
            return name in FUNCTIONS or bool(SYMBOL.fullmatch(name))
        case ast.Attribute(attr=name):
            text = ast.unparse(node)
            return guard and not name.startswith("__") and (text.startswith("L[") or bool(METHOD.fullmatch(text)))
        case ast.Constant(value=str(text)):
            return (
                bool(TEXT.fullmatch(text))
                if guard
                else spelled and bool(re.fullmatch(r"[a-z]+\d+|-?[.\d]{1,30}(e[-+]?\d{1,3})?", text))
            )
        case ast.BinOp(op=ast.LShift()):
            return False
    return isinstance(node, (*SYNTAX, *SYNTAX_PARTS, ast.Constant))


def _power(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow):
        return [node.left, node.right]
    return node.args if isinstance(node, ast.Call) and "Pow" in ast.unparse(node.func) else []


def _is_small_power(operands: list[ast.expr]) -> bool:
    """A tower of powers would never finish."""
    exponent = re.fullmatch(r"(?:Integer|Float)?\(?'?-?([\d.]+)'?(?:, precision=\d+)?\)?", ast.unparse(operands[-1]))
    nested = any(_power(x) for x in ast.walk(operands[0]))
    return exponent is not None and float(exponent[1]) <= MAX_EXPONENT and not nested


def _is_plain_tree(spec: dict[str, Any]) -> bool:
    """Keys end in generated source, and an enum or a default factory is imported."""
    context = spec["context"]
    if isinstance(context, str) and context[:1] in '[{"':
        context = json.loads(context)
    return _is_plain(context) and all(map(_is_plain_tree, spec["children_spec"]))


def _has_plain_keywords(inputs: dict[str, Any]) -> bool:
    """They become the parameters of `forward`, without quotes."""
    _, keywords = inputs["children_spec"]
    names = json.loads(keywords["context"])
    is_dict = keywords["type"] == "builtins.dict" and isinstance(names, list)
    return is_dict and all(isinstance(x, str) and x.isidentifier() for x in names)


def _is_plain(context: Any) -> bool:
    if isinstance(context, dict):
        imports = any(x == "__enum__" or x.startswith("default_factory") for x in context)
        return not imports and _is_plain([*context, *context.values()])
    if isinstance(context, list):
        return all(map(_is_plain, context))
    return not isinstance(context, str) or bool(TEXT.fullmatch(context))
