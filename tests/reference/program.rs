//! One line of the file: values, and steps that name operators as PyTorch does.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use shardwise::{
    CrossEntropy, DTensor, DType, Dims, Keep, LossReduction, Mask, Result, Scalar, Tensor, usage,
};

#[derive(Deserialize)]
pub struct Program {
    pub name: String,
    inputs: Vec<Array>,
    steps: Vec<Step>,
    output: Array,
    output_grad: Option<Array>,
    #[serde(default)]
    input_grads: Vec<Option<Array>>,
}

#[derive(Deserialize)]
struct Array {
    dtype: String,
    shape: Vec<usize>,
    data: Vec<Value>,
}

#[derive(Deserialize)]
struct Step {
    op: String,
    args: Vec<usize>,
    #[serde(flatten)]
    attributes: Map<String, Value>,
}

impl Program {
    pub fn inputs(&self) -> Result<Vec<Tensor>> {
        self.inputs.iter().map(Array::tensor).collect()
    }

    pub fn output(&self) -> Result<Tensor> {
        self.output.tensor()
    }

    pub fn gradients(&self) -> Result<Option<(Tensor, Vec<Option<Tensor>>)>> {
        let Some(output) = &self.output_grad else { return Ok(None) };
        let inputs =
            self.input_grads.iter().map(|grad| grad.as_ref().map(Array::tensor).transpose());
        Ok(Some((output.tensor()?, inputs.collect::<Result<_>>()?)))
    }

    pub fn run(&self, inputs: &[DTensor]) -> Result<DTensor> {
        let mut values = inputs.to_vec();
        for step in &self.steps {
            let args: Vec<&DTensor> = step.args.iter().map(|&index| &values[index]).collect();
            values.push(step.apply(&args)?);
        }
        Ok(values.pop().unwrap())
    }
}

/// A number, a bool, or `"nan"`, `"inf"` or `"-inf"`.
fn scalar(value: &Value) -> Scalar {
    match value {
        Value::Bool(flag) => Scalar::Bool(*flag),
        Value::String(text) => Scalar::Float(text.parse().unwrap()),
        _ => value.as_i64().map_or_else(|| Scalar::Float(value.as_f64().unwrap()), Scalar::Int),
    }
}

impl Array {
    fn tensor(&self) -> Result<Tensor> {
        let (dtype, values): (DType, _) = (self.dtype.parse()?, self.data.iter());
        let float = |value| scalar(value).to_f64();
        let integer =
            |value: &Value| value.as_i64().unwrap_or_else(|| scalar(value).to_f64() as i64);
        match dtype.is_float() {
            true => Tensor::from_vec(values.map(float).collect(), &self.shape)?.to_dtype(dtype),
            false => Tensor::from_vec(values.map(integer).collect(), &self.shape)?.to_dtype(dtype),
        }
    }
}

impl Step {
    fn get<T: DeserializeOwned>(&self, key: &str) -> T {
        T::deserialize(self.attributes.get(key).unwrap_or(&Value::Null)).unwrap()
    }

    fn scalar(&self, key: &str) -> Scalar {
        scalar(&self.attributes[key])
    }

    fn float(&self, key: &str) -> f64 {
        self.scalar(key).to_f64()
    }

    fn dims(&self) -> Dims {
        let dims: Vec<isize> = self.get("dims");
        if self.get("keepdim") { Keep(&dims[..]).into() } else { dims[..].into() }
    }

    fn apply(&self, args: &[&DTensor]) -> Result<DTensor> {
        let (x, dim) = (args[0], || self.get::<isize>("dim"));
        match self.op.as_str() {
            "neg" => x.neg(),
            "abs" => x.abs(),
            "exp" => x.exp(),
            "log" => x.log(),
            "sqrt" => x.sqrt(),
            "rsqrt" => x.rsqrt(),
            "reciprocal" => x.reciprocal(),
            "tanh" => x.tanh(),
            "sigmoid" => x.sigmoid(),
            "sin" => x.sin(),
            "cos" => x.cos(),
            "relu" => x.relu(),
            "silu" => x.silu(),
            "gelu" => x.gelu(),
            "gelu_tanh" => x.gelu_tanh(),
            "add" => x + args[1],
            "sub" => x - args[1],
            "mul" => x * args[1],
            "div" => x / args[1],
            "maximum" => x.maximum(args[1]),
            "minimum" => x.minimum(args[1]),
            "eq" => x.eq(args[1]),
            "ne" => x.ne(args[1]),
            "lt" => x.lt(args[1]),
            "le" => x.le(args[1]),
            "gt" => x.gt(args[1]),
            "ge" => x.ge(args[1]),
            "add_scalar" => x + self.scalar("value"),
            "mul_scalar" => x * self.scalar("value"),
            "pow_scalar" => x.pow(self.scalar("value")),
            "clamp" => x.clamp(self.scalar("min"), self.scalar("max")),
            "where" => x.where_else(args[1], args[2]),
            "masked_fill" => x.masked_fill(args[1], self.scalar("value")),
            "to_dtype" => x.to_dtype(self.get::<String>("dtype").parse()?),
            "sum" => x.sum(self.dims()),
            "mean" => x.mean(self.dims()),
            "var" => x.var(self.dims()),
            "amax" => x.amax(self.dims()),
            "amin" => x.amin(self.dims()),
            "logsumexp" => x.logsumexp(self.dims()),
            "norm" => x.norm(self.float("ord"), self.dims()),
            "argmax" => x.argmax(dim()),
            "argmin" => x.argmin(dim()),
            "cumsum" => x.cumsum(dim()),
            "softmax" => x.softmax(dim()),
            "log_softmax" => x.log_softmax(dim()),
            "topk_values" => Ok(x.topk(self.get("k"), dim())?.0),
            "topk_indices" => Ok(x.topk(self.get("k"), dim())?.1),
            "matmul" => x.matmul(args[1]),
            "linear" => args[2..].iter().try_fold(x.linear(args[1])?, |y, bias| y + *bias),
            "einsum" => DTensor::einsum(&self.get::<String>("equation"), args),
            "reshape" => x.reshape(self.get::<Vec<isize>>("shape")),
            "expand" => x.expand(self.get::<Vec<isize>>("shape")),
            "permute" => x.permute(self.get::<Vec<isize>>("dims")),
            "transpose" => {
                let [a, b] = self.get("dims");
                x.transpose(a, b)
            }
            "squeeze" => x.squeeze(dim()),
            "unsqueeze" => x.unsqueeze(dim()),
            "narrow" => x.narrow(dim(), self.get("start"), self.get("length")),
            "cat" => DTensor::cat(args, dim()),
            "stack" => DTensor::stack(args, dim()),
            "tril" => x.tril(self.get("diagonal")),
            "triu" => x.triu(self.get("diagonal")),
            "index_select" => x.index_select(dim(), args[1]),
            "gather" => x.gather(dim(), args[1]),
            "index_add" => x.index_add(dim(), args[1], args[2]),
            "embedding" => x.embedding(args[1]),
            "layer_norm" => x.layer_norm(args[1], args.get(2).copied(), self.float("eps")),
            "rms_norm" => x.rms_norm(args[1], self.float("eps")),
            "rope" => self.rope(x),
            "attention" => x.attention(
                args[1],
                args[2],
                if self.get("causal") { Mask::Causal } else { Mask::None },
            ),
            "cross_entropy" => self.cross_entropy(x, args[1]),
            other => Err(usage!("unknown operator {other}")),
        }
    }

    fn rope(&self, x: &DTensor) -> Result<DTensor> {
        let (half, offset) = (x.size(-1)? / 2, self.get::<usize>("offset"));
        let frequency = |i| self.float("theta").powf(-(i as f64) / half as f64) as f32;
        let frequencies: Vec<f32> = (0..half).map(frequency).collect();
        let (cos, sin) =
            DTensor::rope_tables(x.mesh(), offset..offset + x.size(-2)?, &frequencies)?;
        x.rope(&cos, &sin)
    }

    fn cross_entropy(&self, logits: &DTensor, targets: &DTensor) -> Result<DTensor> {
        let reduction = match self.get::<String>("reduction").as_str() {
            "mean" => LossReduction::Mean,
            "sum" => LossReduction::Sum,
            "none" => LossReduction::None,
            other => return Err(usage!("unknown reduction {other}")),
        };
        let options = CrossEntropy::new()
            .reduction(reduction)
            .ignore_index(self.get("ignore_index"))
            .label_smoothing(self.float("label_smoothing"));
        logits.cross_entropy_with(targets, &options)
    }
}
