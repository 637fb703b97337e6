"""Tells tensors from numbers by what the code does with them, whatever they are called."""

from collections.abc import Iterator

from devguard.linter.syntax import terms
from devguard.linter.syntax.terms import (
    Attr,
    Call,
    Choice,
    Const,
    Index,
    Items,
    Local,
    Op,
    Param,
    Scope,
    Store,
    Term,
    bare,
    last_name,
    walk,
)

# Attributes and methods of a tensor that give no tensor.
SIZES = frozenset(
    (
        *("shape", "size", "stride", "numel", "nelement", "ndim", "dim", "dtype", "itemsize"),
        *("element_size", "nbytes", "item", "tolist", "requires_grad", "layout", "storage_offset"),
        *("is_contiguous", "is_floating_point", "is_cuda", "is_cpu", "is_xpu", "is_pinned"),
        *("equal", "allclose", "is_tensor", "bit_length"),
    )
)
NEW = ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "new_empty_strided")
_OF_TENSORS = SIZES - {"equal", "size", "dim", "item", "layout", "dtype", "itemsize"} | {
    *("contiguous", "data_ptr", "get_device", "view", "reshape", "unsqueeze", "permute"),
    *(*NEW, "transpose", "flatten", "clone"),
}
_NUMBER_TYPES = frozenset(
    ("int", "float", "bool", "str", "dtype", "SymInt", "Size", "constexpr", "Constexpr", "Constant")
)
_WRAPPING_TYPES = frozenset(("Optional", "Union", "torch", "tuple", "Tuple", "list", "List", "tl"))
_TAKE_SIZES = frozenset(
    (
        *("range", "cdiv", "next_power_of_2", "empty", "zeros", "ones", "rand", "randn", "arange"),
        *("eye", "full", "randint", "new_empty", "new_zeros", "new_ones", "view", "reshape"),
    )
)
_TAKE_DEVICES = frozenset(
    (
        *("device", "set_device", "device_index", "set_device_index", "device_context", "Device"),
        *("get_device_properties", "get_device_capability", "Stream", "current_stream"),
    )
)
_CLOSED = frozenset(("dict", "Dict", "Mapping", "TensorDescriptor"))
_ON_NUMBERS = ("range", "min", "max", "float", "int")
_ARITHMETIC = frozenset(("Add", "Subtract", "Multiply", "Divide", "Power", "Minus"))
_ON_INTEGERS = frozenset(("FloorDivide", "Modulo", "LeftShift", "RightShift", terms.SLICE))


def annotation_words(param: Param) -> set[str]:
    """`Tensor` for `torch.Tensor`, under whatever name torch is imported."""
    found, parts = set(), [*walk(param.annotation)] if param.annotation else []
    modules = {each.base for each in parts if isinstance(each, Attr)}
    for term in (each for each in parts if each not in modules):
        if isinstance(term, Const) and isinstance(term.value, str):
            found |= set("".join(c if c.isalnum() else " " for c in term.value).split())
        else:
            found.add("None" if term is terms.NONE else last_name(term))
    return found - {""}


def direct_uses(term: Term, scope: Scope) -> Iterator[tuple[Term, Term]]:
    """Each user of the term, with the variable through which it has it."""
    queue, seen = [term], {term}
    for each in queue:
        for user in scope.users.get(each, ()):
            if not isinstance(user, Local | Choice):
                yield user, each
            elif user not in seen:
                seen.add(user)
                queue.append(user)


def is_tensor(param: Param, scope: Scope) -> bool:
    if any(word.endswith("Tensor") or word == "Parameter" for word in annotation_words(param)):
        return True
    return any(
        (isinstance(user, Attr) and user.name in _OF_TENSORS)
        or (
            isinstance(user, Call)
            and last_name(user.func).endswith(("_like", "from_dlpack", "as_cuda_array"))
            and user.args[:1] == [t]
        )
        for user, t in direct_uses(param, scope)
    )


def is_device(param: Param, scope: Scope) -> bool:
    if annotation_words(param) & {"device", "Device", "DeviceLikeType"}:
        return True
    return not annotation_words(param) & {"dtype", "bool"} and any(
        (isinstance(user, Attr) and user.name in ("type", "device"))
        or (isinstance(user, Attr) and user.name == "index" and not is_called(user, scope))
        or (isinstance(user, Call) and user.keywords.get("device") is term)
        or (isinstance(user, Call) and last_name(user.func) in _TAKE_DEVICES and term in user.args)
        or (isinstance(user, Store) and last_name(user.target) == "device")
        for user, term in direct_uses(param, scope)
    )


def is_number(param: Param, scope: Scope) -> bool:
    """Or a size, a flag or a name: anything that is on no device."""
    if words := annotation_words(param) - _WRAPPING_TYPES - {"None"}:
        return words <= _NUMBER_TYPES
    if isinstance(param.default, Const) and param.default is not terms.NONE:
        return True
    if param.name in parametrised(scope):
        return True
    uses = list(direct_uses(param, scope))
    if any(isinstance(user, Attr) for user, _ in uses):
        return False
    return any(_counts(user, term, scope, 3) for user, term in uses)


def is_closed(param: Param, scope: Scope) -> bool:
    """A mapping or a descriptor, into which `@guarded` does not look."""
    return param.kind != "**" and (
        not _CLOSED.isdisjoint(annotation_words(param))
        or any(
            (isinstance(user, Call) and term in user.spread)
            or (isinstance(user, Index) and isinstance(getattr(user.key, "value", None), str))
            for user, term in direct_uses(param, scope)
        )
    )


def parametrised(scope: Scope) -> dict[str, Term]:
    """The parameters for which pytest is given a table of plain values, each with any of them."""
    found = dict[str, Term]()
    for mark in (each.func for each in scope.decorators if isinstance(each.func, Call)):
        if last_name(mark.func) == "parametrize" and mark.arguments[1:]:
            texts = (str(t.value) for t in walk(mark.arguments[0]) if isinstance(t, Const))
            names = [name for text in texts for name in text.replace(",", " ").split()]
            row = Op(terms.ITEM, (mark.arguments[1],))
            found |= {n: Index(row, Const(at)) if names[1:] else row for at, n in enumerate(names)}
    return found


def _counts(user: Term, term: Term, scope: Scope, depth: int) -> bool:
    if isinstance(user, Call):
        return last_name(user.func) in _TAKE_SIZES and term in user.args
    if isinstance(user, Index):  # a grid
        return user.key is term and isinstance(bare(term), Items) and is_called(user, scope)
    if isinstance(user, Op) and user.name in _ON_INTEGERS:
        return True
    is_part = isinstance(user, Items) or (isinstance(user, Op) and user.name in _ARITHMETIC)
    outer = direct_uses(user, scope) if is_part and depth else ()
    return any(_counts(each, via, scope, depth - 1) for each, via in outer)


def is_called(term: Term, scope: Scope) -> bool:
    return any(isinstance(user, Call) and user.func is t for user, t in direct_uses(term, scope))


def is_computed_on(param: Param, scope: Scope) -> bool:
    uses = direct_uses(param, scope)
    return any(isinstance(u, Op) and u.name in (*_ARITHMETIC, "MatrixMultiply") for u, _ in uses)


def scalars_of_kernel(kernel: Scope) -> set[Param]:
    """The parameters that the body never uses as an address. Empty if it touches no memory."""
    pointers = {param for param in kernel.params if _is_address(param, kernel)}
    declared = {param for param in kernel.params if is_number(param, kernel)}
    return (set(kernel.params) - pointers if pointers else set()) | declared


def _is_address(param: Param, kernel: Scope) -> bool:
    queue: list[Term] = [param]
    seen = set(queue)
    for term in queue:
        for user in kernel.users.get(term, ()):
            if isinstance(user, Call) and user.func is not term:
                name = last_name(user.func)
                is_memory = name.startswith(("load", "store", "atomic", "make_"))
                is_first = term is next(iter(user.arguments))
                is_helper = not isinstance(user.func, Attr) and name not in _ON_NUMBERS
                if (is_memory and is_first) or is_helper:
                    return True
            elif isinstance(user, Attr) and user.name in ("load", "store", "dtype"):
                return True
            elif user not in seen and (not isinstance(user, Op) or user.name == "Add"):
                seen.add(user)
                queue.append(user)
    return False
