//! Pointwise functions of several tensors, which broadcast, or of a tensor and a number.

use shardwise_tensor::{Binary, Call, DType, Result, Scalar, ensure};

use super::cast::{promote, promote_scalar};
use crate::origin::bits;
use crate::{DTensor, Rule};

const ONE: Rule = Rule::new("...->...");
const TWO: Rule = Rule::new("...,...->...");
const SELECT: Rule = Rule::new("...,...,...->...").linear_in_all(&[1, 2]);

/// The other side of a pointwise operator: a tensor or a number.
#[derive(Clone, Debug)]
pub struct Operand(Value);

#[derive(Clone, Debug)]
enum Value {
    Tensor(DTensor),
    Number(Scalar),
}

impl From<DTensor> for Operand {
    fn from(tensor: DTensor) -> Self {
        Self(Value::Tensor(tensor))
    }
}

impl From<&DTensor> for Operand {
    fn from(tensor: &DTensor) -> Self {
        tensor.clone().into()
    }
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl From<$number> for Operand {
            fn from(number: $number) -> Self {
                Self(Value::Number(number.into()))
            }
        }
    )*};
}

numbers!(Scalar, f32, f64, i32, i64, usize, bool);

impl Operand {
    /// This operand and `tensor` as two tensors of one dtype.
    fn beside(self, tensor: &DTensor) -> Result<(DTensor, DTensor)> {
        match self.0 {
            Value::Tensor(other) => promote(tensor, &other),
            Value::Number(number) => {
                let tensor = promote_scalar(tensor, number)?;
                Ok((tensor.clone(), tensor.scalar_like(number)?))
            }
        }
    }
}

macro_rules! binary_operators {
    ($($(#[$doc:meta])* $name:ident: $kernel:ident;)*) => {
        // These can fail and take numbers too, which the standard traits' methods can't.
        #[allow(clippy::should_implement_trait)]
        impl DTensor {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $name(&self, other: impl Into<Operand>) -> Result<DTensor> {
                let _call = Call::enter(stringify!($name));
                self.binary(Binary::$kernel, other.into())
            }
        )*}
    };
}

binary_operators! {
    /// `self + other`. As with all pointwise operators, shapes broadcast and dtypes are promoted
    /// as in PyTorch, and `other` may be a number.
    add: Add;
    /// `self - other`.
    sub: Sub;
    /// `self * other`.
    mul: Mul;
    /// `self / other`. Integers are divided as f32.
    div: Div;
    /// `self - other * floor(self / other)`, which has the sign of `other`. For an integer by zero
    /// it is 0.
    remainder: Remainder;
    /// `self` to the power of `other`.
    pow: Pow;
    /// The larger of the two, or NaN if either is.
    maximum: Maximum;
    /// The smaller of the two, or NaN if either is.
    minimum: Minimum;
    /// `self == other`, as bools.
    eq: Eq;
    /// `self != other`, as bools.
    ne: Ne;
    /// `self < other`, as bools.
    lt: Lt;
    /// `self <= other`, as bools.
    le: Le;
    /// `self > other`, as bools.
    gt: Gt;
    /// `self >= other`, as bools.
    ge: Ge;
}

impl DTensor {
    /// True where this tensor is false or zero.
    #[track_caller]
    pub fn logical_not(&self) -> Result<DTensor> {
        let _call = Call::enter("logical_not");
        self.eq(false)
    }

    /// `yes` where this bool tensor is true, and `no` elsewhere: `torch.where`.
    #[track_caller]
    pub fn where_else(&self, yes: &DTensor, no: impl Into<Operand>) -> Result<DTensor> {
        let _call = Call::enter("where_else");
        let (yes, no) = no.into().beside(yes)?;
        self.choose(&yes, &no)
    }

    /// `value` where `mask` is true, and this tensor elsewhere.
    #[track_caller]
    pub fn masked_fill(&self, mask: &DTensor, value: impl Into<Scalar>) -> Result<DTensor> {
        let _call = Call::enter("masked_fill");
        mask.choose(&self.scalar_like(value)?, self)
    }

    /// Limits the elements to `min..=max`.
    #[track_caller]
    pub fn clamp(&self, min: impl Into<Scalar>, max: impl Into<Scalar>) -> Result<DTensor> {
        let (_call, min, max) = (Call::enter("clamp"), min.into(), max.into());
        let x = self.implied_reduced()?;
        let y = x.detach().maximum(min)?.minimum(max)?;
        Ok(y.with_slope(&[&x], [&x], move |_, [x], g| {
            x.ge(min)?.where_else(&x.le(max)?.where_else(g, 0)?, 0)
        }))
    }

    pub(super) fn binary(&self, kernel: Binary, other: Operand) -> Result<DTensor> {
        let floats_only = matches!(kernel, Binary::Div | Binary::SwiGlu);
        let float = |x: DTensor| if floats_only { x.to_float() } else { Ok(x) };
        match other.0 {
            Value::Number(number) => {
                float(promote_scalar(self, number)?)?.with_number(kernel, number)
            }
            Value::Tensor(other) if other.dtype() == self.dtype() && !floats_only => {
                self.with_tensor(kernel, &other)
            }
            Value::Tensor(other) => {
                let (a, b) = promote(self, &other)?;
                float(a)?.with_tensor(kernel, &float(b)?)
            }
        }
    }

    fn with_tensor(&self, kernel: Binary, other: &DTensor) -> Result<DTensor> {
        // Pending sums that are added stay one sum, which is rounded once.
        let (mine, theirs) = (self.layout(), other.layout());
        if (self.is_widened() || other.is_widened())
            && matches!(kernel, Binary::Add | Binary::Sub)
            && (mine.pending_axes(), mine.reduction())
                == (theirs.pending_axes(), theirs.reduction())
        {
            let wide = |x: &DTensor| x.clone().unrounded().to_accumulator();
            return wide(self)?.with_tensor(kernel, &wide(other)?)?.to_dtype(self.dtype());
        }
        // A quotient is not taken as linear: by zero, terms give NaN where their sum gives infinity.
        let rule = match kernel {
            Binary::Add | Binary::Sub => TWO.linear_in_all(&[0, 1]),
            Binary::Mul => TWO.linear_in_each(&[0, 1]),
            _ => TWO,
        };
        let operands = rule.align(kernel.name(), &[self, other])?;
        let y = operands.output(operands.piece(0).binary(kernel, operands.piece(1))?)?;
        let (a, b) = (&operands.inputs()[0], &operands.inputs()[1]);
        if !a.is_tracked() && !b.is_tracked() {
            return Ok(y);
        }
        let inputs = [a.layout().clone(), b.layout().clone()];
        Ok(match kernel {
            Binary::Add | Binary::Sub => y.with_slope(&[a, b], [], move |input, [], g| {
                let g = g.sum_to(inputs[input].shape())?;
                if (kernel, input) == (Binary::Sub, 1) { g.neg() } else { Ok(g) }
            }),
            _ => y.with_slope(&[a, b], [a, b], move |input, [a, b], g| {
                slope(kernel, input, a, b, g)?.sum_to(inputs[input].shape())
            }),
        })
    }

    fn with_number(&self, kernel: Binary, number: Scalar) -> Result<DTensor> {
        let linear = match kernel {
            Binary::Mul => number.to_f64().is_finite(),
            Binary::Div => number.to_f64().recip().is_finite(),
            _ => false,
        };
        let rule = if linear { ONE.linear_in_each(&[0]) } else { ONE };
        let operands = rule.align(kernel.name(), &[self])?;
        let y = operands
            .output(operands.piece(0).binary_scalar(kernel, number)?)?
            .depending_on(bits(number));
        let x = &operands.inputs()[0];
        Ok(match kernel {
            Binary::Add | Binary::Sub => y.with_slope(&[x], [], |_, [], g| Ok(g.clone())),
            Binary::Mul | Binary::Div => {
                y.with_slope(&[x], [], move |_, [], g| g.with_number(kernel, number))
            }
            _ => y.with_slope(&[x], [x], move |_, [x], g| {
                slope(kernel, 0, x, &x.scalar_like(number)?, g)
            }),
        })
    }

    fn choose(&self, yes: &DTensor, no: &DTensor) -> Result<DTensor> {
        ensure!(self.dtype() == DType::Bool, "a mask must be bool, not {}", self.summary());
        let operands = SELECT.align("where", &[self, yes, no])?;
        let piece = operands.piece(0).where_else(operands.piece(1), operands.piece(2))?;
        let (mask, inputs) = (&operands.inputs()[0], [yes.layout().clone(), no.layout().clone()]);
        Ok(operands.output(piece)?.with_slope(&[yes, no], [mask], move |input, [mask], g| {
            let g = if input == 0 { mask.where_else(g, 0)? } else { g.masked_fill(mask, 0)? };
            g.sum_to(inputs[input].shape())
        }))
    }
}

/// The gradient of `a` (input 0) or `b` (input 1), before broadcasting is undone.
fn slope(kernel: Binary, input: usize, a: &DTensor, b: &DTensor, g: &DTensor) -> Result<DTensor> {
    let (own, other) = if input == 0 { (a, b) } else { (b, a) };
    match (kernel, input) {
        (Binary::Mul, _) => g.mul(other),
        (Binary::Div, 0) => g.div(b),
        (Binary::Div, _) => g.mul(a.div(b)?.div(b)?)?.neg(),
        (Binary::Remainder, 0) => Ok(g.clone()),
        (Binary::Remainder, _) => {
            // `a / b` may round up to a whole number that the remainder was not taken with.
            let (a, b) = (a.to_accumulator()?, b.to_accumulator()?);
            let times = a.sub(a.remainder(&b)?)?.div(&b)?.add(0.5)?.floor()?;
            g.mul(times.to_dtype(g.dtype())?)?.neg()
        }
        (Binary::Pow, 0) => g.mul(a.pow(b.sub(1)?)?.mul(b)?.masked_fill(&b.eq(0)?, 0)?),
        (Binary::Pow, _) => g.mul(a.pow(b)?.mul(a.log()?)?.masked_fill(&a.eq(0)?, 0)?),
        (Binary::SwiGlu, 0) => a.binary(Binary::SiluGrad, g.mul(b)?.into()),
        (Binary::SwiGlu, _) => swiglu(a, g),
        // A tie shares the gradient evenly.
        (Binary::Maximum | Binary::Minimum, _) => {
            let loses = if kernel == Binary::Maximum { own.lt(other)? } else { own.gt(other)? };
            own.eq(other)?.where_else(&g.mul(0.5)?, g)?.masked_fill(&loses, 0)
        }
        _ => Err(shardwise_tensor::usage!("{} has no gradient", kernel.name())),
    }
}

/// `silu(gate) * up`, in one pass.
#[track_caller]
pub fn swiglu(gate: &DTensor, up: &DTensor) -> Result<DTensor> {
    let _call = Call::enter("swiglu");
    gate.binary(Binary::SwiGlu, up.into())
}
