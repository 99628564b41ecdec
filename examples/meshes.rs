//! Named submeshes and redistribution: `cargo run --example meshes -- [cpu|cuda]`.

use shardwise::Redistribution;
use shardwise::prelude::*;

fn main() -> Result<()> {
    let device = std::env::args().nth(1).map_or(Ok(DeviceKind::Cpu), |name| name.parse())?;
    Launch::new(4).device(device).run(|world| {
        let report = |text: String| {
            if world.rank() == 0 {
                println!("{text}\n");
            }
        };

        //      tp
        // dp  0  1
        //     2  3
        let mesh = DeviceMesh::new(&world, [("dp", 2), ("tp", 2)])?;
        let (dp, tp) = (mesh.submesh(["dp"])?, mesh.submesh(["tp"])?);
        let flat = mesh.flatten(["dp", "tp"], "all")?;
        report(format!("rank 0 is in {dp:?}, {tp:?} and {flat:?}"));

        // Each slice along tp works on its own: here it adds up its ranks.
        let own = DTensor::from_vec(vec![world.rank() as i64], [1], &mesh.local(), Vec::new())?;
        let sum = DTensor::from_local(&own, &tp, "S(0)")?.sum(..)?.item::<i64>()?;
        assert_eq!(sum, if world.rank() < 2 { 1 } else { 5 });

        // Sizes need not divide: 5 rows are 3 and 2, and 3 columns are 2 and 1.
        let whole = DTensor::arange(0..15, &mesh, "R,R")?.reshape([5, 3])?;
        let mut x =
            whole.redistribute([("dp", Placement::shard(0)), ("tp", Placement::shard(1))])?;
        report(x.to_string());

        // Each change of layout takes one collective, which brings a rank only what it lacks.
        for placements in ["S(1),S(0)", "S(0),S(0)", "S(0),R"] {
            let layout = Layout::new(x.shape(), &mesh, placements)?;
            let plan = Redistribution::new(x.layout(), &layout)?;
            report(format!("{plan}, at most {} bytes a rank", plan.bytes(x.dtype())));
            x = x.to_layout(&layout)?;
        }

        // A sum over a dim that is cut stays pending until something needs its value.
        let columns = x.sum(0)?;
        report(format!("{columns:?} is {:?}", columns.to_vec::<i64>()?));

        let moved = x.to_mesh(&flat, "S(0)")?;
        report(moved.to_string());
        assert_eq!(moved.to_vec::<i64>()?, whole.to_vec::<i64>()?);
        Ok(())
    })?;
    Ok(())
}
