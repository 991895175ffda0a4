"""The derivative of an elementwise function at every element, as each library's users write it."""

import jax


def in_jax(function, order):
    for _ in range(order):
        function = jax.grad(function)
    return jax.jit(jax.vmap(function))


def in_torch(torch, function, order, x):
    x = x.detach().requires_grad_(order > 0)
    y = function(x)
    for n in range(1, order + 1):
        (y,) = torch.autograd.grad(y, x, torch.ones(()).to(y).expand_as(y), create_graph=n < order)
    return y


def in_paddle(paddle, function, order, x):
    x = x.detach()
    x.stop_gradient = order == 0
    y = function(x)
    for n in range(1, order + 1):
        (y,) = paddle.grad(y, x, create_graph=n < order)
    return y
