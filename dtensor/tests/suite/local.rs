//! Pieces, and the collectives on them that carry gradients.

use shardwise_dtensor::collective::{self, exchange_counts};
use shardwise_dtensor::{DTensor, Layout, local_map};
use shardwise_tensor::Tensor;

use crate::{assert_refused, gradient, on, read, vector};

#[test]
fn a_round_trip_through_pieces_keeps_value_and_gradient() {
    on("dp=2,tp=3", |mesh| {
        for placements in ["R,R", "S(0),R", "R,S(0)", "S(0),S(0)", "P(sum),S(0)", "R,P(sum)"] {
            let x = vector(&[1., 2., 3., 4.], mesh, placements)?.requires_grad()?;
            let y = DTensor::from_local(&x.to_local().mul(3)?, mesh, placements)?;
            assert_eq!(read(&y)?, [3., 6., 9., 12.], "{placements}");
            y.mul(&y)?.sum(..)?.backward()?;
            assert_eq!(gradient(&x)?, [18., 36., 54., 72.], "{placements}");
        }
        Ok(())
    });
}

#[test]
fn the_gradient_of_a_replicated_input_adds_up_over_the_ranks() {
    on("tp=3", |mesh| {
        let x = vector(&[2., 5.], mesh, "S(0)")?;
        let gain = vector(&[1.], mesh, "R")?.requires_grad()?;
        local_map(&[&x, &gain], x.layout(), |p| p[0].mul(&p[1]))?.sum(..)?.backward()?;
        assert_eq!(gradient(&gain)?, [7.]);
        Ok(())
    });
}

#[test]
fn ranks_that_take_different_branches_stay_in_step() {
    on("tp=2", |mesh| {
        let x = vector(&[2., 10.], mesh, "S(0)")?;
        let a = vector(&[1.], mesh, "R")?.requires_grad()?;
        let b = vector(&[1.], mesh, "R")?.requires_grad()?;
        let branch = |pieces: &[DTensor]| pieces[0].mul(&pieces[1 + mesh.world().rank()]);
        local_map(&[&x, &a, &b], x.layout(), branch)?.sum(..)?.backward()?;
        assert_eq!([gradient(&a)?, gradient(&b)?], [[2.], [10.]]);
        Ok(())
    });
}

#[test]
fn all_to_all_sends_gradients_back_with_the_splits_swapped() {
    on("ep=3", |mesh| {
        let (group, rank) = (mesh.group("ep")?, mesh.world().rank());
        let x = vector(&[1., 2., 3., 4., 5., 6.], mesh, "S(0)")?.requires_grad()?;
        // Rank 1 gets nothing. What reaches rank r is scaled by r + 1.
        let send = [[1, 0, 1], [0, 0, 2], [2, 0, 0]][rank];
        let y = local_map(&[&x], x.layout(), |pieces| {
            let receive = exchange_counts(&group, &send)?;
            let arrived = collective::all_to_all(&pieces[0], &group, &send, &receive)?;
            collective::all_to_all(&arrived.mul(&arrived)?.mul(rank + 1)?, &group, &receive, &send)
        })?;
        assert_eq!(read(&y)?, [1., 12., 27., 48., 25., 36.]);
        y.sum(..)?.backward()?;
        assert_eq!(gradient(&x)?, [2., 12., 18., 24., 10., 12.]);
        Ok(())
    });
}

#[test]
fn gathers_and_reductions_have_their_mirror_images_as_gradients() {
    on("tp=3", |mesh| {
        let (group, counts) = (mesh.group("tp")?, [2, 2, 0]);
        let x = vector(&[1., 2., 3., 4.], mesh, "S(0)")?.requires_grad()?;
        let y = local_map(&[&x], x.layout(), |pieces| {
            let all = collective::all_gather(&pieces[0], &group, &counts)?;
            let total = collective::all_reduce(&pieces[0].sum(..)?, &group)?;
            collective::reduce_scatter(&all.mul(&total)?, &group, &counts)
        })?;
        // y = 3 x sum(x), so its sum is 3 sum(x)^2.
        assert_eq!(read(&y)?, [30., 60., 90., 120.]);
        y.sum(..)?.backward()?;
        assert_eq!(gradient(&x)?, [60.; 4]);
        Ok(())
    });
}

#[test]
fn pieces_that_no_layout_gives_are_refused_on_every_rank() {
    on("tp=2", |mesh| {
        let length = [1, 3][mesh.world().rank()];
        let piece = Tensor::from_vec(vec![0_f32; length], &[length])?;
        assert_refused(DTensor::from_local(&piece, mesh, "S(0)"), "would hold [2]");
        assert_refused(DTensor::from_local(&piece, mesh, "R"), "but it gave [3]");
        assert_refused(DTensor::from_local_in(&piece, &Layout::new([4], mesh, "S(0)")?), "[2]");
        Ok(())
    });
}
