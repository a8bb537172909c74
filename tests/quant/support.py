from jax.extend import core

TYPES = {
    "fp8": ("float8_e4m3fn", "float8_e5m2"),
    "nanoo_fp8": ("float8_e4m3fnuz", "float8_e5m2fnuz"),
    "int8": ("int8", "int8"),
}


def matmuls(jaxpr):
    """The operands of every matmul in a traced function, however deeply nested."""
    for equation in jaxpr.eqns:
        if "dot_general" in equation.primitive.name:
            yield tuple(operand.aval for operand in equation.invars[:2])
        for inner in core.jaxprs_in_params(equation.params):
            yield from matmuls(inner)


def type_names(operands):
    return tuple(operand.dtype.name for operand in operands)
