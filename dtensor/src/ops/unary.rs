//! Pointwise functions of one tensor. Each is one row of the table below.

use shardwise_tensor::{Binary, Call, Result, Unary};

use crate::{DTensor, Rule};

const ANY: Rule = Rule::new("...->...");
const LINEAR: Rule = ANY.linear_in_each(&[0]);

/// How to get the input's gradient from the output's, and what has to be saved for it.
enum Slope {
    Constant(f64),
    FromInput(fn(&DTensor, &DTensor) -> Result<DTensor>),
    FromOutput(fn(&DTensor, &DTensor) -> Result<DTensor>),
}

use Slope::{Constant, FromInput, FromOutput};

macro_rules! unary_operators {
    ($($(#[$doc:meta])* $name:ident: $kernel:ident, $slope:expr;)*) => {
        impl DTensor {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $name(&self) -> Result<DTensor> {
                self.unary(stringify!($name), Unary::$kernel, $slope)
            }
        )*}
    };
}

unary_operators! {
    /// `-x`.
    neg: Neg, Constant(-1.0);
    /// `|x|`.
    abs: Abs, FromInput(|x, g| g.mul(x.sign()?));
    /// -1, 0 or 1.
    sign: Sign, Constant(0.0);
    /// The largest whole number that is not above `x`, in the same dtype.
    floor: Floor, Constant(0.0);
    /// `e` to the power of `x`.
    exp: Exp, FromOutput(|y, g| g.mul(y));
    /// The natural logarithm.
    log: Log, FromInput(|x, g| g.div(x));
    /// `log(1 + x)`, which keeps the digits of a small `x`.
    log1p: Log1p, FromInput(|x, g| g.div(x.add(1)?));
    /// The square root.
    sqrt: Sqrt, FromOutput(|y, g| g.div(y)?.mul(0.5));
    /// `1 / sqrt(x)`.
    rsqrt: Rsqrt, FromOutput(|y, g| g.mul(y.pow(3)?)?.mul(-0.5));
    /// `1 / x`.
    reciprocal: Reciprocal, FromOutput(|y, g| g.mul(y.mul(y)?)?.neg());
    /// The hyperbolic tangent.
    tanh: Tanh, FromOutput(|y, g| g.mul(y.mul(y)?.neg()?.add(1)?));
    /// `1 / (1 + exp(-x))`.
    sigmoid: Sigmoid, FromOutput(|y, g| g.mul(y)?.mul(y.neg()?.add(1)?));
    /// The sine.
    sin: Sin, FromInput(|x, g| g.mul(x.cos()?));
    /// The cosine.
    cos: Cos, FromInput(|x, g| g.mul(x.sin()?)?.neg());
    /// `max(x, 0)`.
    relu: Relu, FromOutput(|y, g| g.masked_fill(&y.le(0)?, 0));
    /// `log(1 + exp(x))`, which does not overflow.
    softplus: Softplus, FromInput(|x, g| g.mul(x.sigmoid()?));
    /// `x * sigmoid(x)`.
    silu: Silu, FromInput(|x, g| x.binary(Binary::SiluGrad, g.into()));
    /// `x` times the normal distribution function at `x`.
    gelu: Gelu, FromInput(|x, g| x.binary(Binary::GeluGrad, g.into()));
    /// [`gelu`](Self::gelu), approximated with `tanh` as in GPT-2.
    gelu_tanh: GeluTanh, FromInput(|x, g| x.binary(Binary::GeluTanhGrad, g.into()));
}

impl DTensor {
    #[track_caller]
    fn unary(&self, name: &'static str, kernel: Unary, slope: Slope) -> Result<DTensor> {
        let _call = Call::enter(name);
        let exact = kernel.takes_integers();
        let input = if exact { self.clone() } else { self.to_float()? };
        let operands = if kernel == Unary::Neg { LINEAR } else { ANY }.align(name, &[&input])?;
        let (x, y) = (&operands.inputs()[0], operands.output(operands.piece(0).unary(kernel)?)?);
        Ok(match slope {
            Constant(slope) => y.with_slope(&[x], [], move |_, [], g| g.mul(slope)),
            FromInput(slope) => y.with_slope(&[x], [x], move |_, [x], g| slope(x, g)),
            FromOutput(slope) => y.clone().with_slope(&[x], [&y], move |_, [y], g| slope(y, g)),
        })
    }
}
