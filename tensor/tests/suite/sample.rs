//! Choosing tokens.

use shardwise_tensor::seam::fused::{self, RandomKey, Sampling};
use shardwise_tensor::*;

use crate::oracle::*;

on_each_device!(
    draws_follow_the_tempered_nucleus,
    the_first_of_the_likeliest_is_taken_when_nothing_else_may_be,
    damaged_logits_have_no_probability
);

fn sampling(temperature: f64, top_p: f64, stream: u64) -> Sampling {
    Sampling { temperature, top_p, key: RandomKey { seed: 7, stream } }
}

fn draws_follow_the_tempered_nucleus(device: Device) -> Result<()> {
    // At temperature 2 the shares are 0.1, 0.4, 0.2 and 0.3, and top-p 0.8 leaves out the first.
    let logits = [0.1_f64, 0.4, 0.2, 0.3].map(|share| 2.0 * share.ln());
    let how: Vec<_> = (0..9000).map(|stream| sampling(2.0, 0.8, stream)).collect();
    let (tokens, logprobs) = fused::sample(
        &vector(&logits, DType::F32, device)?.expand(&[9000, 4])?,
        &fused::sampling(&how)?,
    )?;
    let tokens = array(&tokens);
    assert_close(&logprobs, &tokens.map(|&token| logits[token as usize] - logsumexp(&logits)), 8.0);
    let counts = [0.0, 1.0, 2.0, 3.0].map(|token| tokens.iter().filter(|&&t| t == token).count());
    assert_eq!(counts[0], 0);
    for (count, expected) in counts.into_iter().zip([0, 4000, 2000, 3000]) {
        assert!(count.abs_diff(expected) < 200, "{counts:?}");
    }
    Ok(())
}

fn the_first_of_the_likeliest_is_taken_when_nothing_else_may_be(device: Device) -> Result<()> {
    let low = f64::NEG_INFINITY;
    for dtype in FLOATS {
        for (logits, temperature, top_p) in [
            ([1.0, low, 3.0, 3.0], 0.0, 1.0),
            ([1.0, low, 3.0, 3.0], 1.0, 1e-300),
            ([1.0, low, 3.0, 2.0], 1e-300, 1.0),
            ([low, low, -3.0, low], 1e300, 1.0),
        ] {
            let how: Vec<_> = (0..9).map(|stream| sampling(temperature, top_p, stream)).collect();
            let (tokens, _) = fused::sample(
                &vector(&logits, dtype, device)?.expand(&[9, 4])?,
                &fused::sampling(&how)?,
            )?;
            assert_eq!(tokens.to_vec::<i64>()?, [2; 9], "{temperature} and {top_p} in {dtype}");
        }
    }
    Ok(())
}

fn damaged_logits_have_no_probability(device: Device) -> Result<()> {
    let (nan, high) = (f64::NAN, f64::INFINITY);
    let logits = vector(&[1.0, nan, nan, nan, 1.0, high, -high, -high], DType::BF16, device)?;
    for temperature in [0.0, 1.0] {
        let (tokens, logprobs) = fused::sample(
            &logits.reshape(&[4, 2])?,
            &fused::sampling(&[sampling(temperature, 0.5, 0); 4])?,
        )?;
        assert!(tokens.to_vec::<i64>()?.iter().all(|token| (0..2).contains(token)));
        assert!(logprobs.to_vec::<f32>()?.iter().all(|logprob| !logprob.is_finite()));
    }
    assert_refused(
        fused::sample(&logits, &fused::sampling(&[sampling(1.0, 1.0, 0)])?),
        "of shape [rows, at least 1]",
    );
    Ok(())
}
