from tvm import IRModule

import sparsetir as st


def at_stage(func, stage):
    """A stage I function, lowered to stage 1, 2 or 3."""
    for lower in (st.lower_sparse_iter, st.lower_sparse_buffer)[: stage - 1]:
        func = lower(func)
    return func


def run_pass(make_pass, func):
    (result,) = make_pass()(IRModule.from_expr(func)).functions.values()
    return result


def parameters(kernel):
    """The names of a kernel's parameters, as the function's first line has them."""
    return [getattr(param, "handle", param.name) for param in kernel.signature.params]


def call_with_known(kernel, arguments):
    kernel(**{name: arguments[name] for name in parameters(kernel)})
