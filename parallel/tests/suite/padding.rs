//! A padded batch through an encoder that is shaped like BERT.

use shardwise_dtensor::{DTensor, Mask, Placement};
use shardwise_mesh::{DeviceMesh, Launch};
use shardwise_parallel::{
    ColwiseParallel, Embedding, LayerNorm, Linear, Module, Plan, RowwiseParallel, Weights,
    parallelize_module,
};
use shardwise_tensor::{DType, Result};

const VOCABULARY: usize = 11;
const CONTEXT: usize = 1024;
const HEADS: usize = 4;
const HEAD: usize = 2;
const WIDTH: usize = HEADS * HEAD;

#[derive(Module)]
struct Layer {
    query: Linear,
    key: Linear,
    value: Linear,
    mixed: Linear,
    attention_norm: LayerNorm,
    up: Linear,
    down: Linear,
    output_norm: LayerNorm,
}

#[derive(Module)]
struct Encoder {
    words: Embedding,
    places: Embedding,
    layers: Vec<Layer>,
}

impl Encoder {
    fn new(mesh: &DeviceMesh) -> Result<Self> {
        let weights = Weights::random(mesh, 3);
        let layer = |index| {
            let at = |name| weights.at("layers").at(index).at(name);
            let square = |name| Linear::new(at(name), WIDTH, WIDTH);
            Ok(Layer {
                query: square("query")?,
                key: square("key")?,
                value: square("value")?,
                mixed: square("mixed")?,
                attention_norm: LayerNorm::new(at("attention_norm"), WIDTH, 1e-12)?,
                up: Linear::new(at("up"), WIDTH, 13)?,
                down: Linear::new(at("down"), 13, WIDTH)?,
                output_norm: LayerNorm::new(at("output_norm"), WIDTH, 1e-12)?,
            })
        };
        let mut encoder = Self {
            words: Embedding::new(weights.at("words"), VOCABULARY, WIDTH)?,
            places: Embedding::new(weights.at("places"), CONTEXT, WIDTH)?,
            layers: (0..2).map(layer).collect::<Result<_>>()?,
        };
        let by_heads = |plan: Plan, name| plan.with(name, ColwiseParallel::new().unit(HEAD));
        let layer = (["query", "key", "value"].into_iter().fold(Plan::new(), by_heads))
            .with("mixed", RowwiseParallel::new().unit(HEAD))
            .with("up", ColwiseParallel::new())
            .with("down", RowwiseParallel::new());
        let plan = Plan::new().with("words", RowwiseParallel::new()).with_plan("layers.*", &layer);
        parallelize_module(&mut encoder, mesh, &plan)?;
        Ok(encoder)
    }

    fn forward(&self, ids: &DTensor, mask: &Mask) -> Result<DTensor> {
        let [rows, length] = ids.sizes()?;
        let places = DTensor::arange(0..length as i64, ids.mesh(), Placement::Replicate)?;
        let mut x = self.words.forward(ids)?.add(self.places.forward(&places)?)?;
        for layer in &self.layers {
            let heads = |linear: &Linear| {
                linear.forward(&x)?.reshape([rows, length, HEADS, HEAD])?.transpose(1, 2)
            };
            let mixed =
                heads(&layer.query)?.attention(&heads(&layer.key)?, &heads(&layer.value)?, mask)?;
            let mixed = layer.mixed.forward(&mixed.transpose(1, 2)?.flatten(2, 3)?)?;
            x = layer.attention_norm.forward(&x.add(mixed)?)?;
            let fed = layer.down.forward(&layer.up.forward(&x)?.gelu()?)?;
            x = layer.output_norm.forward(&x.add(fed)?)?;
        }
        Ok(x)
    }

    /// Runs rows of these lengths as one batch, and backward from a loss on their real tokens.
    /// `first` numbers the first row. Gives the real tokens' outputs.
    fn step(&self, mesh: &DeviceMesh, first: usize, lengths: &[usize]) -> Result<Vec<f32>> {
        let (rows, longest) = (lengths.len(), lengths.iter().copied().max().unwrap_or(0));
        let id = |at: usize| ((first + at / longest) * 5 + (at % longest).pow(2)) % VOCABULARY;
        let ids = (0..rows * longest).map(|at| id(at) as i64).collect();
        let ids = DTensor::from_vec(ids, [rows, longest], mesh, "R")?;
        let given =
            DTensor::from_vec(lengths.iter().map(|&n| n as i64).collect(), [rows], mesh, "R")?;
        let y =
            self.forward(&ids, &if rows == 1 { Mask::None } else { Mask::None.lengths(&given)? })?;
        let real = (0..).zip(lengths).map(|(row, &len)| y.select(0, row)?.narrow(0, 0, len));
        let real = DTensor::cat(&real.collect::<Result<Vec<_>>>()?.iter().collect::<Vec<_>>(), 0)?;
        real.sin()?.sum(..)?.backward()?;
        real.to_dtype(DType::F32)?.to_vec()
    }

    fn gradients(&self) -> Result<Vec<f32>> {
        let each = self.parameters().into_iter().map(|param| param.grad()?.unwrap().to_vec());
        Ok(each.collect::<Result<Vec<_>>>()?.concat())
    }
}

fn on_ranks<T: Send>(
    ranks: usize,
    body: impl Fn(&DeviceMesh) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let device = std::env::var("SHARDWISE_TEST_DEVICE").unwrap_or("cpu".into()).parse()?;
    Launch::new(ranks).device(device).run(|world| body(&DeviceMesh::new(&world, [("tp", ranks)])?))
}

#[test]
fn a_padded_batch_equals_each_row_alone() -> Result<()> {
    let lengths = [9, 1, 0, 14, 5];
    let alone = on_ranks(1, |mesh| {
        let encoder = Encoder::new(mesh)?;
        let rows = lengths.iter().enumerate().filter(|(_, len)| **len > 0);
        let outputs = rows.map(|(row, &len)| encoder.step(mesh, row, &[len]));
        Ok([outputs.collect::<Result<Vec<_>>>()?.concat(), encoder.gradients()?].concat())
    })?;
    for ranks in [1, 2, 3, 5] {
        let together = on_ranks(ranks, |mesh| {
            let encoder = Encoder::new(mesh)?;
            Ok([encoder.step(mesh, 0, &lengths)?, encoder.gradients()?].concat())
        })?;
        for got in together {
            approx::assert_abs_diff_eq!(&got[..], &alone[0][..], epsilon = 1e-4);
        }
    }
    Ok(())
}

#[test]
fn the_memory_of_a_padded_batch_is_linear_in_its_length() -> Result<()> {
    for ranks in [1, 2, 3, 5] {
        let peak = |length: usize| {
            on_ranks(ranks, |mesh| {
                Encoder::new(mesh)?.step(mesh, 0, &[length, length / 2])?;
                Ok(mesh.world().memory().peak())
            })
        };
        // A matrix of scores would make the second increase four times the first.
        let [short, middle, long] = [peak(256)?[0], peak(512)?[0], peak(CONTEXT)?[0]];
        let growth = (long - middle) as f64 / (middle - short) as f64;
        assert!((1.8..2.1).contains(&growth), "tp={ranks}: {short}, {middle} and {long} bytes");
    }
    Ok(())
}
