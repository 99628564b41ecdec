//! Attention with grouped kv heads, and rotary position embeddings.

use std::borrow::Borrow;
use std::ops::Range;

use shardwise_mesh::DeviceMesh;
use shardwise_tensor::seam::fused::{self, Attention};
use shardwise_tensor::{Call, DType, Reduction, Result, Tensor, ensure};
use smallvec::smallvec;

use super::Mask;
use crate::layout::{Dim, Layout};
use crate::{Backward, DTensor, Placement, Rule, Saved};

const ROPE: Rule = Rule::new("...sd,sh,sh->...sd").whole("dh").linear_in_each(&[0]);
const ROPE_BY_ROW: Rule = Rule::new("bnsd,bsh,bsh->bnsd").whole("dh").linear_in_each(&[0]);

impl DTensor {
    /// Scaled dot-product attention of these queries, `[batch, heads, queries, width]`, over keys
    /// and values of shape `[batch, kv heads, keys, width]`. Consecutive heads share a kv head.
    ///
    /// The queries' layout decides. Each rank needs the kv heads of its own heads, and all keys:
    /// if the heads are cut by whole kv groups the kv heads are cut with them, and otherwise every
    /// rank needs all of them. Keys and values that were cut by positions are gathered again in
    /// backward, and not kept.
    #[track_caller]
    pub fn attention(
        &self,
        keys: &DTensor,
        values: &DTensor,
        mask: impl Borrow<Mask>,
    ) -> Result<DTensor> {
        let _call = Call::enter("attention");
        self.attention_scaled(keys, values, mask, (self.size(-1)? as f64).sqrt().recip())
    }

    /// [`attention`](Self::attention) with a `scale` other than `1 / sqrt(width)`.
    #[track_caller]
    pub fn attention_scaled(
        &self,
        keys: &DTensor,
        values: &DTensor,
        mask: impl Borrow<Mask>,
        scale: f64,
    ) -> Result<DTensor> {
        let _call = Call::enter("attention");
        if let Some(sent) = DTensor::together("attention", &[self, keys, values])? {
            return sent[0].attention_scaled(&sent[1], &sent[2], mask, scale);
        }
        let ([batch, heads, _, width], [kv_batch, kv_heads, _, kv_width]) =
            (self.sizes()?, keys.sizes()?);
        ensure!(
            (batch, width, keys.shape()) == (kv_batch, kv_width, values.shape())
                && heads >= kv_heads
                && kv_heads > 0
                && heads.is_multiple_of(kv_heads),
            "attention can't take {}, {} and {}: batch and width must agree, keys and values \
             need one shape, and the heads must be a multiple of the kv heads",
            self.summary(),
            keys.summary(),
            values.summary()
        );
        let (q_layout, kv_layout, options) = arrange(self.layout(), keys.shape(), scale);
        let (q, k, v) =
            (self.implied(&q_layout)?, keys.implied(&kv_layout)?, values.implied(&kv_layout)?);
        let [starts, ends] = mask.borrow().bounds(&q, keys.shape()[2])?;
        let options = Attention { starts, ends, ..options };
        let (out, lse) =
            fused::attention(q.local_tensor(), k.local_tensor(), v.local_tensor(), &options)?;
        let y = DTensor::new(out, q_layout.clone()).made_by("attention", &[&q, &k, &v]);
        let y = mask.borrow().mark(y.depending_on(scale.to_bits()).along(2, keys));

        let backward = Backward::new(&[&q, &k, &v]);
        if !backward.is_needed() {
            return Ok(y);
        }
        let lse = DTensor::new(lse, q_layout.with_dims(q_layout.dims()[..3].into()));
        let [k, v] = [(keys, &k), (values, &v)]
            .map(|(given, used)| if given.layout().dims()[2].is_whole() { used } else { given });
        let saved = [&q, k, v, &y, &lse].map(Saved::new);
        Ok(backward.attach_one(y, move |g| {
            let mut saved = Saved::load_all(saved)?;
            for gathered in &mut saved[1..3] {
                *gathered = gathered.implied(&kv_layout)?;
            }
            let [q, k, v, y, lse] = saved.each_ref().map(DTensor::local_tensor);
            let (dq, dk, dv) =
                fused::attention_backward(q, k, v, y, lse, g.local_tensor(), &options)?;
            // Ranks that share kv heads, or keys, each have a term of their gradient.
            let terms =
                kv_layout.with_pending(q_layout.cut_axes() - kv_layout.cut_axes(), Reduction::Sum);
            let dq = DTensor::new(dq, q_layout).made_by("attention_backward", &saved[..3]);
            Ok(vec![Some(dq), Some(DTensor::new(dk, terms.clone())), Some(DTensor::new(dv, terms))])
        }))
    }

    /// Rotates the two halves of the last dim of `[..., positions, width]` by the angles of
    /// [`rope_tables`](Self::rope_tables).
    ///
    /// Where each row of `[batch, heads, positions, width]` has its own positions, the tables are
    /// `[batch, positions, width / 2]`.
    #[track_caller]
    pub fn rope(&self, cos: &DTensor, sin: &DTensor) -> Result<DTensor> {
        let _call = Call::enter("rope");
        ensure!(!cos.is_tracked() && !sin.is_tracked(), "rope has no gradient for its tables");
        let dtype = self.dtype().accumulator();
        self.rotated(&cos.to_dtype(dtype)?, &sin.to_dtype(dtype)?, false)
    }

    /// The cosines and sines of `position x frequency`, replicated, in f32. There is one
    /// frequency for each pair of the width that is rotated.
    #[track_caller]
    pub fn rope_tables(
        mesh: &DeviceMesh,
        positions: Range<usize>,
        frequencies: &[f32],
    ) -> Result<(DTensor, DTensor)> {
        let _call = Call::enter("rope_tables");
        let range = positions.start as i64..positions.end as i64;
        let positions = DTensor::arange(range, mesh, Placement::Replicate)?.to_dtype(DType::F32)?;
        let frequencies = Tensor::from_vec(frequencies.to_vec(), &[frequencies.len()])?;
        let angles = positions.unsqueeze(1)?.mul(DTensor::from_whole(
            &frequencies,
            mesh,
            Placement::Replicate,
        )?)?;
        Ok((angles.cos()?, angles.sin()?))
    }

    fn rotated(&self, cos: &DTensor, sin: &DTensor, inverse: bool) -> Result<DTensor> {
        let rule = if cos.ndim() == 3 { ROPE_BY_ROW } else { ROPE };
        let operands = rule.align("rope", &[self, cos, sin])?;
        let [x, cos, sin] = [0, 1, 2].map(|input| operands.piece(input));
        let y = operands.output(match (x.shape(), cos.shape()) {
            // The rows become one long row, which is a view where the heads were split off last.
            (&[batch, heads, positions, width], &[_, _, half]) => {
                let long = |table: &Tensor| {
                    table.expand(&[batch, positions, half])?.reshape(&[batch * positions, half])
                };
                let x = x.transpose(0, 1)?.reshape(&[heads, batch * positions, width])?;
                let y = fused::rope(&x, &long(cos)?, &long(sin)?, inverse)?;
                y.reshape(&[heads, batch, positions, width])?.transpose(0, 1)?
            }
            _ => fused::rope(x, cos, sin, inverse)?,
        })?;
        let tables = [1, 2].map(|input| &operands.inputs()[input]);
        Ok(y.with_gradient(&[self], tables, move |_, [cos, sin], g| g.rotated(cos, sin, !inverse)))
    }
}

/// The layouts in which the kernel takes the queries and the keys, and what it must know of them.
pub(super) fn arrange(
    queries: &Layout,
    kv_shape: &[usize],
    scale: f64,
) -> (Layout, Layout, Attention) {
    let (given, here, group) = (queries.dims(), queries.here(), queries.shape()[1] / kv_shape[1]);
    let (heads, kv_heads, group, first_head) = match given[1].split(group) {
        Some((kv_heads, members)) => (given[1].clone(), kv_heads, members.len_at(here).max(1), 0),
        None => {
            let heads = given[1].coarsenings().find(Dim::is_contiguous);
            let heads = heads.unwrap_or(Dim::whole(given[1].size()));
            let first = heads.runs_at(here).first().map_or(0, |run| run.start);
            (heads, Dim::whole(kv_shape[1]), group, first)
        }
    };
    let (batch, positions, width) = (&given[0], given[2].clone(), Dim::whole(kv_shape[3]));
    let q = queries.reduced().with_dims(smallvec![batch.clone(), heads, positions, width.clone()]);
    let kv = q.with_dims(smallvec![batch.clone(), kv_heads, Dim::whole(kv_shape[2]), width]);
    (q, kv, Attention { first_head, ..Attention::new(scale, group) })
}
