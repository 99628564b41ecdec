//! `+`, `-`, `*` and `/`. They give a `Result`, as in `(&a + &b)? * 2.0`.

use std::ops;

use shardwise_tensor::{Call, Result};

use super::cast::promote_scalar;
use crate::{DTensor, Operand};

macro_rules! arithmetic {
    ($($trait:ident $method:ident),*) => {$(
        arithmetic!(@for $trait $method DTensor);
        arithmetic!(@for $trait $method &DTensor);
    )*};
    (@for $trait:ident $method:ident $tensor:ty) => {
        impl<T: Into<Operand>> ops::$trait<T> for $tensor {
            type Output = Result<DTensor>;

            #[track_caller]
            fn $method(self, other: T) -> Result<DTensor> {
                DTensor::$method(&self, other)
            }
        }

        impl ops::$trait<$tensor> for f64 {
            type Output = Result<DTensor>;

            #[track_caller]
            fn $method(self, tensor: $tensor) -> Result<DTensor> {
                let _call = Call::enter(stringify!($method));
                let tensor = promote_scalar(&tensor, self.into())?;
                DTensor::$method(&tensor.scalar_like(self)?, tensor)
            }
        }
    };
}

arithmetic!(Add add, Sub sub, Mul mul, Div div);

impl ops::Neg for &DTensor {
    type Output = Result<DTensor>;

    #[track_caller]
    fn neg(self) -> Result<DTensor> {
        DTensor::neg(self)
    }
}

impl ops::Neg for DTensor {
    type Output = Result<DTensor>;

    #[track_caller]
    fn neg(self) -> Result<DTensor> {
        DTensor::neg(&self)
    }
}
