//! Which rank holds what.
#![expect(clippy::single_range_in_vec_init, reason = "a dim is held as a list of ranges")]

use fastrand::Rng;
use itertools::Itertools;
use shardwise_dtensor::testing::random_layout;
use shardwise_dtensor::{Layout, Placement};
use shardwise_tensor::{DType, Device, Result, Tensor};

use crate::{assert_refused, fake};

/// The indices of a vector that each rank holds.
fn held(mesh: &str, length: usize, placements: &str) -> Vec<Vec<usize>> {
    let layout = Layout::new([length], &fake(0, mesh), placements).unwrap();
    let of = |&rank| layout.held_by(rank).unwrap().remove(0).into_iter().flatten().collect();
    layout.mesh().ranks().iter().map(of).collect()
}

#[test]
fn the_last_pieces_may_be_short_or_empty() {
    assert_eq!(held("tp=4", 5, "S(0)"), [&[0, 1][..], &[2, 3], &[4], &[]]);
    assert_eq!(held("dp=2,tp=2", 2, "S(0),S(0)"), [&[0][..], &[], &[1], &[]]);
}

#[test]
fn units_stay_whole_and_groups_are_each_cut() {
    assert_eq!(held("tp=2", 6, "S(0,unit=2)"), [&[0, 1, 2, 3][..], &[4, 5]]);
    assert_eq!(held("tp=2", 6, "S(0,groups=3)"), [[0, 2, 4], [1, 3, 5]]);
}

#[test]
fn an_axis_can_cut_what_a_later_one_left() {
    assert_eq!(held("dp=2,tp=2", 5, "S(0,after=tp),S(0)"), [&[0, 1][..], &[3], &[2], &[4]]);
}

#[test]
fn spellings_of_one_layout_are_equal() -> Result<()> {
    let layout = |text| Layout::new([8, 6], &fake(0, "a=2,b=1"), text);
    for text in ["s0,R", "[Shard(0), Replicate()]", "Shard(dim=-2),S(1)", "S(0,unit=2),P(max)"] {
        assert_eq!(layout(text)?, layout("S(0),R")?, "{text}");
    }
    Ok(())
}

#[test]
fn random_layouts_cover_each_element_and_survive_as_text() -> Result<()> {
    let mut rng = Rng::with_seed(1);
    for seed in 0..1500 {
        let sizes = (0..rng.usize(1..4)).map(|axis| format!("a{axis}={}", rng.usize(1..5)));
        let mesh = fake(0, &sizes.collect_vec().join(","));
        let shape = (0..rng.usize(..3)).map(|_| rng.usize(..13)).collect_vec();
        let layout = random_layout(&Tensor::empty(&shape, DType::F32, Device::Meta)?, &mesh, seed)?;
        assert_eq!(Layout::new(&shape, &mesh, layout.to_string().as_str())?, layout);

        let indices = |&rank: &usize| {
            let dims = layout.held_by(rank).unwrap().into_iter();
            dims.map(|runs| runs.into_iter().flatten().collect_vec()).multi_cartesian_product()
        };
        let holders = mesh.ranks().iter().flat_map(indices).counts();
        assert_eq!(holders.len(), shape.iter().product::<usize>(), "{layout:?}");
        assert!(holders.values().all_equal(), "{layout:?}");
    }
    Ok(())
}

#[test]
fn a_picture_names_the_holders() -> Result<()> {
    let layout = Layout::new([5, 4], &fake(1, "dp=2,tp=2"), "S(0),P(sum)")?;
    assert_eq!(layout.held(), [[0..3], [0..4]]);
    let lines = [
        "dim 0 \\ dim 1   0..4",
        "              ┌──────┐",
        "         0..3 │ 0+1  │",
        "              ├──────┤",
        "         3..5 │ 2+3  │",
        "              └──────┘",
    ];
    assert_eq!(layout.picture(), lines.join("\n"));
    Ok(())
}

#[test]
fn impossible_layouts_are_refused_by_cause() {
    let layout = |text| Layout::new([6, 4], &fake(0, "dp=2,tp=2"), text);
    assert_refused(layout("S(0)"), "one placement for each");
    assert_refused(layout("S(2),R"), "dim 2 is out of range");
    assert_refused(layout("S(0,unit=4),R"), "not a multiple");
    assert_refused(layout("S(0,unit=0),R"), "not a multiple");
    assert_refused(layout("S(0,after=ep),R"), "ep");
    assert_refused(layout("S(0,after=tp),S(1)"), "to cut dim 0");
    assert_refused(layout("S(0,after=tp),S(0,after=dp)"), "cycle");
    assert_refused(layout("P(sum),P(max)"), "can't have both");
    assert_refused(layout("Q,R"), "not a placement");
    assert_refused(Layout::new([1 << 40, 1 << 40], &fake(0, "tp=2"), "R"), "2^56");
    assert_refused(Layout::new([1 << 40], &fake(0, "tp=2"), "S(0,groups=1073741824)"), "limit");
}

#[test]
fn garbled_placements_never_panic() {
    let words = "S( R P( ) , 0 1 -1 3 unit= groups= after= dp tp sum é [ ] 18446744073709551615";
    let (words, mesh) = (words.split(' ').collect_vec(), fake(0, "dp=2,tp=3"));
    let mut rng = Rng::with_seed(2);
    let mut accepted = 0;
    for _ in 0..20_000 {
        let mut parts = "S( 0 , unit= 3 ) , S( 0 , after= dp )".split(' ').collect_vec();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..parts.len());
            parts[at] = if rng.u8(..4) == 0 { "" } else { words[rng.usize(..words.len())] };
        }
        let layout = Placement::parse_list(&parts.concat())
            .and_then(|placements| Layout::new([6, 3], &mesh, placements));
        accepted += usize::from(layout.is_ok_and(|layout| !layout.picture().is_empty()));
    }
    assert!(accepted > 100, "only {accepted} texts got past the parser");
}
