//! Operators driven by indices.

use ndarray::{ArrayD, Axis};
use shardwise_tensor::seam::fused::{self};
use shardwise_tensor::*;

use crate::oracle::*;

on_each_device!(
    locate_counts_through_the_held_runs,
    gather_and_scatter_follow_each_id,
    whole_entries_are_selected_and_added,
    entries_are_written_in_place_unless_they_are_shared,
    ids_out_of_range_are_named,
);

/// A GPU reports a bad index only when a value is read.
fn read(result: Result<Tensor>) -> Result<Tensor> {
    result?.to_device(Device::Cpu)
}

fn locate_counts_through_the_held_runs(device: Device) -> Result<()> {
    let ids = vector(&[0., 2., 3., 4., 7., 8., 9., -100.], DType::I64, device)?;
    let found = fused::locate(&ids, &[2..4, 5..5, 7..9], 10, Some(-100))?;
    assert_eq!(found.to_vec::<i64>()?, [-1, 0, 1, -1, 2, 3, -1, -1]);
    let unheld = fused::locate(&ids.narrow(0, 0, 2)?.to_dtype(DType::U32)?, &[], 10, None)?;
    assert_eq!(unheld.to_vec::<i64>()?, [-1, -1]);
    assert_refused(
        read(fused::locate(&ids, &[], 10, None)),
        "index -100 is out of range for size 10",
    );
    assert_refused(
        read(fused::locate(&ids, &[], 9, Some(-100))),
        "index 9 is out of range for size 9",
    );
    assert_refused(fused::locate(&ids, &[4..6, 0..2], 10, None), "ascend");
    Ok(())
}

fn gather_and_scatter_follow_each_id(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    for &dtype in DType::ALL {
        for (shape, dim, count) in
            [([3, 4, 5], 0, 7), ([3, 4, 5], 2, 30), ([3, 0, 5], 1, 2), ([3, 4, 5], 1, 0)]
        {
            let mut picks = shape;
            picks[dim] = count;
            let (x, src, ids) = (
                inputs.any(&shape, dtype)?,
                inputs.any(&picks, dtype)?,
                inputs.ids(&picks, shape[dim])?,
            );
            let (table, terms) = (array(&x), array(&src));
            let (mut read, mut added) = (ArrayD::zeros(&picks[..]), table.clone());
            for (at, &id) in array(&ids).indexed_iter().filter(|(_, id)| **id >= 0.0) {
                let mut there = at.clone();
                there[dim] = id as usize;
                read[&at] = table[&there];
                added[&there] += terms[&at];
            }
            assert_close(&x.gather(dim, &ids)?, &read, 0.0);
            assert_close(&x.scatter_add(dim, &ids, &src)?, &added, 16.0);
        }
    }
    Ok(())
}

fn whole_entries_are_selected_and_added(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    for dtype in [DType::F32, DType::BF16, DType::I64] {
        for (shape, dim, picks) in
            [([11, 2100], 0, [70, 2100]), ([6, 5], 1, [6, 9]), ([6, 1], 0, [4, 1])]
        {
            let (x, src) = (inputs.any(&shape, dtype)?, inputs.any(&picks, dtype)?);
            let ids = inputs.ids(&[picks[dim]], shape[dim])?;
            let (table, terms, axis) = (array(&x), array(&src), Axis(dim));
            let (mut read, mut added) = (ArrayD::zeros(&picks[..]), table.clone());
            for (i, id) in array(&ids).into_iter().enumerate().filter(|(_, id)| *id >= 0.0) {
                read.index_axis_mut(axis, i).assign(&table.index_axis(axis, id as usize));
                added.index_axis_mut(axis, id as usize).scaled_add(1.0, &terms.index_axis(axis, i));
            }
            assert_close(&x.index_select(dim, &ids)?, &read, 0.0);
            assert_close(&x.index_add(dim, &ids, &src)?, &added, 32.0);
            assert_close(&x, &table, 0.0);
        }
    }
    Ok(())
}

fn ids_out_of_range_are_named(device: Device) -> Result<()> {
    let x = Tensor::zeros(&[2, 3], DType::F32, device)?;
    for id in [2.0, -2.0] {
        let (ids, words) =
            (vector(&[0.0, id], DType::I64, device)?, format!("index {id} is out of range"));
        assert_refused(read(x.index_select(0, &ids)), &words);
        assert_refused(read(x.index_add(0, &ids, &x)), &words);
    }
    assert_refused(x.gather(0, &x), "must be i64 or i32");
    Ok(())
}

fn entries_are_written_in_place_unless_they_are_shared(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    let ids = vector(&[4., -1., 0.], DType::I64, device)?;
    for &dtype in DType::ALL {
        for len in [3, 16] {
            let (before, src) =
                (inputs.any(&[2, 5, len], dtype)?, inputs.dense(&[2, 3, len], dtype)?);
            let (mut x, old, mut want) = (before.clone(), array(&before), array(&before));
            for (from, to) in [(0, 4), (2, 0)] {
                want.index_axis_mut(Axis(1), to).assign(&array(&src).index_axis(Axis(1), from));
            }
            fused::index_copy(&mut x, 1, &ids, &src)?;
            assert_close(&x, &want, 0.0);
            assert_close(&before, &old, 0.0);
            let mut short = x.narrow(1, 0, 4)?;
            let written = fused::index_copy(&mut short, 1, &ids, &src).map(|()| short);
            assert_refused(read(written), "index 4 is out of range for size 4");
        }
    }
    Ok(())
}
