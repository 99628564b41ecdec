use itertools::Itertools;
use shardwise_mesh::seam;
use shardwise_mesh::{DeviceMesh, MAX_RANKS, MeshShape, ReduceOp, World, launch};
use shardwise_tensor::Result;

use crate::{assert_refused, floats};

fn cube(rank: usize) -> Result<DeviceMesh> {
    DeviceMesh::new(&World::fake(rank, 30)?, [("a", 2), ("b", 3), ("c", 5)])
}

#[test]
fn a_submesh_is_this_ranks_slice_in_the_order_asked() -> Result<()> {
    let mesh = cube(23)?;
    assert_eq!(mesh.coordinate(), Some(&[1, 1, 3][..]));
    let sub = mesh.submesh(["b", "a"])?;
    assert_eq!((sub.to_string(), sub.ranks()), ("b=3,a=2".into(), &[3, 18, 8, 23, 13, 28][..]));
    assert_eq!(sub.submesh(["a"])?, mesh.submesh(["a"])?);
    assert_eq!(sub.ranks(), seam::group_over(&mesh, &[1, 0])?.ranks());
    assert_eq!(
        (mesh.group("c")?.index(), seam::group_over(&mesh, &[1, 0])?.name()),
        (Some(3), "b+a")
    );
    assert_eq!(*seam::root(&sub.submesh(["a"])?), mesh);
    Ok(())
}

#[test]
fn flatten_merges_axes_and_unflatten_splits_them_any_way() -> Result<()> {
    let mesh = cube(23)?;
    let flat = mesh.flatten(["c", "a"], "ca")?;
    assert_eq!((flat.to_string(), flat.coordinate()), ("ca=10,b=3".into(), Some(&[7, 1][..])));
    assert_eq!(flat.group("ca")?.ranks(), seam::group_over(&mesh, &[2, 0])?.ranks());
    assert_eq!(flat.unflatten("ca", [("c", 5), ("a", 2)])?.submesh(["a", "b", "c"])?, mesh);
    assert_eq!(flat.unflatten("ca", [("x", 2), ("y", 5)])?.group("y")?.ranks(), [22, 8, 23, 9, 24]);
    Ok(())
}

#[test]
fn seen_from_gives_what_the_other_rank_computes() -> Result<()> {
    for seed in 0..20 {
        let mut ranks = (0..14).collect_vec();
        fastrand::Rng::with_seed(seed).shuffle(&mut ranks);
        let derive = |rank| {
            let axes = [("a", 2), ("b", 3), ("c", 2)];
            let mesh = DeviceMesh::with_ranks(&World::fake(rank, 14)?, axes, ranks[..12].to_vec())?;
            let split = mesh.flatten(["c", "b"], "cb")?.unflatten("cb", [("x", 3), ("y", 2)])?;
            split.submesh(["y", "x"])?.submesh(["x"])
        };
        let meshes: Vec<_> = (0..14).map(derive).try_collect()?;
        for (here, there) in (0..14).cartesian_product(0..14) {
            let seen = seam::seen_from(&meshes[here], there);
            assert_eq!(
                (seen.shape(), seen.ranks()),
                (meshes[there].shape(), meshes[there].ranks())
            );
            assert_eq!(seen.coordinate_of(there).as_deref(), meshes[there].coordinate());
        }
    }
    Ok(())
}

#[test]
fn a_rank_outside_a_mesh_holds_it_without_a_coordinate() -> Result<()> {
    let mesh = DeviceMesh::with_ranks(&World::fake(2, 5)?, [("a", 2), ("b", 2)], [4, 0, 3, 1])?;
    assert_eq!((mesh.coordinate(), mesh.coordinate_of(3)), (None, Some(vec![1, 0])));
    assert_eq!(mesh.submesh(["b"])?.ranks(), [4, 0]);
    assert_eq!(mesh.group("a")?.index(), None);
    assert_eq!((mesh.local().ranks(), mesh.local().coordinate()), (&[2][..], Some(&[][..])));
    Ok(())
}

#[test]
fn all_meshes_of_a_rank_have_the_same_local_mesh() -> Result<()> {
    let mesh = cube(7)?;
    let other = DeviceMesh::new(mesh.world(), [("x", 30)])?;
    assert_eq!(mesh.submesh(["b"])?.local(), other.local().local());
    assert_ne!(mesh.local(), cube(8)?.local());
    Ok(())
}

#[test]
fn a_gather_follows_the_order_of_the_mesh() {
    let gathered = launch(4, |world| {
        let mesh = DeviceMesh::with_ranks(&world, [("x", 4)], [2, 0, 3, 1])?;
        mesh.group("x")?.all_gather(&floats(&[world.rank() as f32]))?.wait()?.to_vec::<f32>()
    });
    assert_eq!(gathered.unwrap(), [[2., 0., 3., 1.]; 4]);
}

#[test]
fn a_mesh_is_made_by_its_members_alone() {
    let sums = launch(3, |world| {
        let mut sums = Vec::new();
        for ranks in [[0, 1], [1, 2]].into_iter().filter(|ranks| ranks.contains(&world.rank())) {
            let group = DeviceMesh::with_ranks(&world, [("x", 2)], ranks)?.group("x")?;
            let sum = group.all_reduce(&floats(&[world.rank() as f32]), ReduceOp::Sum)?.wait()?;
            sums.extend(sum.to_vec::<f32>()?);
        }
        Ok(sums)
    });
    assert_eq!(sums.unwrap(), [&[1.][..], &[1., 3.], &[3.]]);
}

#[test]
fn a_mesh_shape_reads_and_prints() -> Result<()> {
    let shape: MeshShape = " dp=16, fsdp = 128,tp=8".parse()?;
    assert_eq!((shape.to_string(), shape.size()), ("dp=16,fsdp=128,tp=8".into(), 16_384));
    let mesh = DeviceMesh::new(&World::fake(16_383, 16_384)?, &shape)?;
    assert_eq!(mesh.coordinate(), Some(&[15, 127, 7][..]));
    Ok(())
}

#[test]
fn a_garbled_mesh_shape_is_refused_or_survives_as_text() {
    let words = "dp|tp|=|,| |0|1|7|-1|+2|é|\0|1048576|18446744073709551615|99999999999999999999|";
    let words = words.split('|').collect_vec();
    let (mut rng, mut accepted) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..20_000 {
        let mut parts = "dp = 2 , fsdp = 3 , tp = 4".split(' ').collect_vec();
        for _ in 0..rng.usize(1..4) {
            let (at, word) = (rng.usize(..parts.len()), words[rng.usize(..words.len())]);
            if rng.bool() { parts[at] = word } else { parts.insert(at, word) }
        }
        if let Ok(shape) = parts.concat().parse::<MeshShape>() {
            assert!((1..=MAX_RANKS).contains(&shape.size()), "{shape}");
            assert_eq!(shape.to_string().parse::<MeshShape>().unwrap(), shape);
            accepted += 1;
        }
    }
    assert!((1_000..15_000).contains(&accepted), "{accepted}");
}

#[test]
fn bad_meshes_are_refused_with_their_cause() -> Result<()> {
    for (text, words) in [
        ("", "not name=size"),
        ("tp", "not name=size"),
        ("tp=-1", "not name=size"),
        ("tp=0", "has size 0"),
        ("=2", "cannot name a mesh axis"),
        ("tp=2,tp=2", "is repeated"),
        ("a=4294967296,b=4294967296", "past the limit"),
        ("a=1,b=1,c=1,d=1,e=1,f=1,g=1,h=1,i=1", "at most 8 axes"),
    ] {
        assert_refused(text.parse::<MeshShape>(), words);
    }
    let world = World::fake(0, 4)?;
    assert_refused(DeviceMesh::new(&world, [("tp", 3)]), "needs 3 ranks, but the world has 4");
    assert_refused(DeviceMesh::with_ranks(&world, [("tp", 2)], [1, 1]), "listed twice");
    assert_refused(DeviceMesh::with_ranks(&world, [("tp", 2)], 0..), "no rank 4");
    assert_refused(DeviceMesh::with_ranks(&world, [("tp", 2)], [1]), "but 1 were given");
    let mesh = DeviceMesh::new(&world, [("data", 2), ("tp", 2)])?;
    assert_refused(mesh.submesh(["dta"]), "did you mean \"data\"?");
    assert_refused(mesh.submesh(["tp", "tp"]), "is repeated");
    assert_refused(mesh.flatten(["tp"], "data"), "is repeated");
    assert_refused(mesh.unflatten("tp", [("x", 3)]), "has 2 ranks, but x=3 makes 3");
    assert_refused(seam::group_over(&mesh, &[2]), "no axis number 2");
    Ok(())
}
