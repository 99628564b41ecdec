//! What every backend must do, as a function of one rank's world.
//!
//! Inputs are a function of the member, so each rank works out its expected results alone, in
//! plain `f64`s. This file stands by itself, for the tests of other backends to include.

use itertools::Itertools;
use shardwise_mesh::{DeviceMesh, Group, ReduceOp, World};
use shardwise_tensor::{DType, Device, Result, Tensor};

const DTYPES: [DType; 9] = {
    use DType::*;
    [F32, F64, BF16, F16, I64, I32, U32, U8, Bool]
};

/// The width of most inputs.
const WIDTH: usize = 3;

/// Runs every collective on `world`, and panics on a wrong result.
pub fn every_collective(world: &World) -> Result<()> {
    let all = world.all();
    for dtype in DTYPES {
        Case::new(&all, dtype).run()?;
    }
    for group in subgroups(world)? {
        Case::new(&group, DType::F32).run()?;
    }
    let case = Case::new(&all, DType::F32);
    case.scalars_and_empty_tensors()?;
    case.large_and_strided_inputs()?;
    case.max_and_min_keep_nan()?;
    case.half_precision_accumulates_in_f32()?;
    case.sums_are_bit_identical()?;
    case.handles_in_any_order()?;
    case.shape_only_inputs()
}

/// Groups whose positions are not their ranks: everyone rotated by one, and the ranks of this
/// one's parity in descending order.
fn subgroups(world: &World) -> Result<[Group; 2]> {
    let size = world.size();
    let rotated = DeviceMesh::with_ranks(world, [("x", size)], (1..size).chain([0]))?;
    let alike = (0..size).rev().filter(|rank| rank % 2 == world.rank() % 2).collect_vec();
    Ok([rotated.group("x")?, world.group(&alike)?])
}

struct Case<'a> {
    group: &'a Group,
    me: usize,
    n: usize,
    dtype: DType,
}

impl<'a> Case<'a> {
    fn new(group: &'a Group, dtype: DType) -> Self {
        Self { group, me: group.index().unwrap(), n: group.size(), dtype }
    }

    fn run(&self) -> Result<()> {
        self.reductions()?;
        self.gathers_and_scatters()?;
        self.exchanges()?;
        self.group.barrier()?.wait()
    }

    /// The first `rows` rows of a member's input. Their sums and products are exact in any dtype.
    fn values(&self, member: usize, rows: usize) -> Vec<f64> {
        let mut rng = fastrand::Rng::with_seed(member as u64);
        let most = if self.dtype == DType::Bool { 1 } else { 2 };
        (0..rows * WIDTH).map(|_| rng.u8(0..=most).into()).collect()
    }

    fn tensor(&self, values: Vec<f64>, shape: &[usize]) -> Result<Tensor> {
        Tensor::from_vec(values, shape)?
            .to_dtype(self.dtype)?
            .to_device(self.group.world().device())
    }

    fn input(&self, rows: usize) -> Result<Tensor> {
        self.tensor(self.values(self.me, rows), &[rows, WIDTH])
    }

    fn read(&self, tensor: &Tensor) -> Result<Vec<f64>> {
        self.group.world().synchronize()?;
        assert_eq!((tensor.dtype(), tensor.device()), (self.dtype, self.group.world().device()));
        tensor.to_device(Device::Cpu)?.to_dtype(DType::F64)?.to_vec()
    }

    #[track_caller]
    fn check(&self, result: &Tensor, expected: &[f64]) -> Result<()> {
        let case = format!("{} on member {} of {}", self.dtype, self.me, self.group);
        assert_eq!(result.shape(), [expected.len() / WIDTH, WIDTH], "{case}");
        assert_eq!(self.read(result)?, expected, "{case}");
        Ok(())
    }

    fn reduced(&self, op: ReduceOp, rows: usize) -> Vec<f64> {
        let combine = |a: f64, b: f64| match op {
            ReduceOp::Max => a.max(b),
            ReduceOp::Min => a.min(b),
            ReduceOp::Product => a * b,
            _ if self.dtype == DType::Bool => a.max(b),
            _ => a + b,
        };
        let inputs = (0..self.n).map(|member| self.values(member, rows));
        inputs.reduce(|a, b| a.iter().zip(b).map(|(&a, b)| combine(a, b)).collect()).unwrap()
    }

    fn joined(&self, counts: &[usize]) -> Vec<f64> {
        counts.iter().enumerate().flat_map(|(member, &rows)| self.values(member, rows)).collect()
    }

    /// Uneven, and empty for every third member.
    fn counts(&self) -> Vec<usize> {
        (0..self.n).map(|member| (2 * member + 1) % 3).collect()
    }

    /// This member's rows of `whole`.
    fn piece(&self, whole: &[f64], counts: &[usize]) -> Vec<f64> {
        let start: usize = counts[..self.me].iter().sum();
        whole[start * WIDTH..][..counts[self.me] * WIDTH].to_vec()
    }

    fn reductions(&self) -> Result<()> {
        let (group, even, counts) = (self.group, vec![2; self.n], self.counts());
        let total = counts.iter().sum();
        for op in [ReduceOp::Sum, ReduceOp::Max, ReduceOp::Min, ReduceOp::Product] {
            let input = self.input(5)?;
            self.check(&group.all_reduce(&input, op)?.wait()?, &self.reduced(op, 5))?;
            self.check(&input, &self.values(self.me, 5))?;
            let piece = group.reduce_scatter(&self.input(2 * self.n)?, op)?.wait()?;
            self.check(&piece, &self.piece(&self.reduced(op, 2 * self.n), &even))?;
            let piece = group.reduce_scatter_uneven(&self.input(total)?, &counts, op)?.wait()?;
            self.check(&piece, &self.piece(&self.reduced(op, total), &counts))?;
        }
        if self.dtype.is_float() {
            let scaled = self.values(self.me, total).iter().map(|x| x * self.n as f64).collect();
            let (input, sum) =
                (self.tensor(scaled, &[total, WIDTH])?, self.reduced(ReduceOp::Sum, total));
            self.check(&group.all_reduce(&input, ReduceOp::Avg)?.wait()?, &sum)?;
            let piece = group.reduce_scatter_uneven(&input, &counts, ReduceOp::Avg)?.wait()?;
            self.check(&piece, &self.piece(&sum, &counts))?;
        }
        Ok(())
    }

    fn gathers_and_scatters(&self) -> Result<()> {
        let (group, even, counts) = (self.group, vec![2; self.n], self.counts());
        let (mine, total) = (self.input(counts[self.me])?, counts.iter().sum());
        self.check(&group.all_gather(&self.input(2)?)?.wait()?, &self.joined(&even))?;
        self.check(&group.all_gather_uneven(&mine, &counts)?.wait()?, &self.joined(&counts))?;
        for root in [0, self.n - 1] {
            self.check(&group.broadcast(&self.input(4)?, root)?.wait()?, &self.values(root, 4))?;
            let piece = group.scatter(&self.input(2 * self.n)?, root)?.wait()?;
            self.check(&piece, &self.piece(&self.values(root, 2 * self.n), &even))?;
            let piece = group.scatter_uneven(&self.input(total)?, &counts, root)?.wait()?;
            self.check(&piece, &self.piece(&self.values(root, total), &counts))?;
            let evenly = group.gather(&self.input(2)?, root)?.wait()?;
            let unevenly = group.gather_uneven(&mine, &counts, root)?.wait()?;
            for (joined, counts) in [(evenly, &even), (unevenly, &counts)] {
                assert_eq!(joined.is_some(), self.me == root);
                joined.map_or(Ok(()), |joined| self.check(&joined, &self.joined(counts)))?;
            }
        }
        Ok(())
    }

    fn exchanges(&self) -> Result<()> {
        let Self { group, me, n, dtype } = *self;
        let arrivals = |sent: &dyn Fn(usize) -> Vec<usize>| {
            let from = |peer| self.piece(&self.values(peer, sent(peer).iter().sum()), &sent(peer));
            (0..n).flat_map(from).collect_vec()
        };
        self.check(&group.all_to_all(&self.input(2 * n)?)?.wait()?, &arrivals(&|_| vec![2; n]))?;
        let sent = |from: usize| (0..n).map(|to| (from + 2 * to + 1) % 3).collect_vec();
        let received = (0..n).map(|from| sent(from)[me]).collect_vec();
        let input = self.input(sent(me).iter().sum())?;
        self.check(
            &group.all_to_all_uneven(&input, &sent(me), &received)?.wait()?,
            &arrivals(&sent),
        )?;

        // Member i has i rows. Round a ring, then along a line, whose first member gets zeros.
        let (next, before, input) = ((me + 1) % n, (me + n - 1) % n, self.input(me)?);
        let ring = group.permute(&input, Some(next), Some(before), &[before, WIDTH])?;
        self.check(&ring.wait()?, &self.values(before, before))?;
        let (to, from) = ((next > me).then_some(next), me.checked_sub(1));
        let line = group.permute(&input, to, from, &[before, WIDTH])?.wait()?;
        self.check(&line, &from.map_or(vec![0.; before * WIDTH], |from| self.values(from, from)))?;

        // Messages down the line, which arrive in order.
        for rows in [2, 0, 1] {
            if let Some(from) = from {
                let message = group.recv(&[rows, WIDTH], dtype, from)?.wait()?;
                self.check(&message, &self.values(from, rows))?;
            }
            if let Some(to) = to {
                group.send(&self.input(rows)?, to)?.wait()?;
            }
        }
        Ok(())
    }

    fn scalars_and_empty_tensors(&self) -> Result<()> {
        let Self { group, me, n, .. } = *self;
        let scalar = self.tensor(vec![me as f64], &[])?;
        let most = group.all_reduce(&scalar, ReduceOp::Max)?.wait()?;
        let last = group.broadcast(&scalar, n - 1)?.wait()?;
        for result in [most, last] {
            assert_eq!((result.ndim(), self.read(&result)?), (0, vec![n as f64 - 1.]));
        }
        let all = group.all_gather(&scalar)?.wait()?;
        assert_eq!(all.shape(), [n]);
        assert_eq!(self.read(&all)?, (0..n).map(|member| member as f64).collect_vec());

        let empty = self.tensor(vec![], &[n, 0])?;
        assert_eq!(group.all_reduce(&empty, ReduceOp::Sum)?.wait()?.shape(), [n, 0]);
        assert_eq!(group.all_gather(&empty)?.wait()?.shape(), [n * n, 0]);
        assert_eq!(group.reduce_scatter(&empty, ReduceOp::Sum)?.wait()?.shape(), [1, 0]);
        assert_eq!(group.all_to_all(&empty)?.wait()?.shape(), [n, 0]);
        Ok(())
    }

    fn large_and_strided_inputs(&self) -> Result<()> {
        let (group, sum) = (self.group, ReduceOp::Sum);
        for rows in [self.n, 1009 * self.n] {
            let plain = self.input(rows)?;
            let strided = plain.transpose(0, 1)?.contiguous()?.transpose(0, 1)?;
            let (expected, counts) = (self.reduced(sum, rows), vec![rows / self.n; self.n]);
            self.check(&group.all_reduce(&strided, sum)?.wait()?, &expected)?;
            let wide = group.all_reduce(&plain.transpose(0, 1)?, sum)?.wait()?;
            self.check(&wide.transpose(0, 1)?, &expected)?;
            let piece = group.reduce_scatter(&strided, sum)?.wait()?;
            self.check(&piece, &self.piece(&expected, &counts))?;
            self.check(&group.all_gather(&strided)?.wait()?, &self.joined(&vec![rows; self.n]))?;
        }
        let ones = self.tensor(vec![1.], &[])?.expand(&[2, WIDTH])?;
        self.check(&group.all_reduce(&ones, sum)?.wait()?, &[self.n as f64; 2 * WIDTH])
    }

    /// Slot i is NaN on member i alone, and the last slot on nobody.
    fn max_and_min_keep_nan(&self) -> Result<()> {
        for dtype in DTYPES.into_iter().filter(|dtype| dtype.is_float()) {
            let case = Self { dtype, ..*self };
            let values = (0..=self.n).map(|slot| if slot == self.me { f64::NAN } else { 1. });
            let input = case.tensor(values.collect(), &[self.n + 1])?;
            for op in [ReduceOp::Max, ReduceOp::Min] {
                let result = case.read(&self.group.all_reduce(&input, op)?.wait()?)?;
                assert!(result[..self.n].iter().all(|x| x.is_nan()), "{op} of {dtype}: {result:?}");
                assert_eq!(result[self.n], 1.);
                let piece = self.group.reduce_scatter(&input.narrow(0, 0, self.n)?, op)?.wait()?;
                assert!(case.read(&piece)?[0].is_nan(), "{op} of {dtype}");
            }
        }
        Ok(())
    }

    fn half_precision_accumulates_in_f32(&self) -> Result<()> {
        // 256 + 1 is 256 in bf16, so rounding at each addition would lose ones.
        let (bf16, f16) =
            (Self { dtype: DType::BF16, ..*self }, Self { dtype: DType::F16, ..*self });
        let value = |member: usize| match member {
            0 if self.n > 2 => 256.,
            2 => -256.,
            _ => 1.,
        };
        let rows = 2 * self.n;
        let input = bf16.tensor(vec![value(self.me); rows * WIDTH], &[rows, WIDTH])?;
        let sum = vec![(0..self.n).map(value).sum(); rows * WIDTH];
        bf16.check(&self.group.all_reduce(&input, ReduceOp::Sum)?.wait()?, &sum)?;
        bf16.check(&self.group.reduce_scatter(&input, ReduceOp::Sum)?.wait()?, &sum[..2 * WIDTH])?;

        let input = f16.tensor(vec![40000.; WIDTH], &[1, WIDTH])?;
        f16.check(&self.group.all_reduce(&input, ReduceOp::Avg)?.wait()?, &[40000.; WIDTH])
    }

    fn sums_are_bit_identical(&self) -> Result<()> {
        let mut rng = fastrand::Rng::with_seed(self.me as u64);
        for length in [7, 10_007] {
            let input = self.tensor((0..length).map(|_| rng.f64()).collect(), &[length])?;
            let sum = self.group.all_reduce(&input, ReduceOp::Sum)?.wait()?;
            let all = self.read(&self.group.all_gather(&sum)?.wait()?)?;
            assert!(all.chunks(length).all_equal());
        }
        Ok(())
    }

    /// Each member waits in an order of its own, and drops other handles than its peers do.
    fn handles_in_any_order(&self) -> Result<()> {
        let start = |rows| Ok((rows, self.group.all_reduce(&self.input(rows)?, ReduceOp::Sum)?));
        let mut handles: Vec<_> =
            [1, 2, 3000, 4, 3001, 6].into_iter().map(start).collect::<Result<_>>()?;
        fastrand::Rng::with_seed(self.me as u64).shuffle(&mut handles);
        handles.truncate(4);
        self.group.barrier()?.wait()?;
        for (rows, handle) in handles {
            self.check(&handle.wait()?, &self.reduced(ReduceOp::Sum, rows))?;
        }
        Ok(())
    }

    fn shape_only_inputs(&self) -> Result<()> {
        let input = Tensor::empty(&[2, WIDTH], self.dtype, Device::Meta)?;
        let all = self.group.all_gather(&input)?.wait()?;
        assert_eq!((all.device(), all.shape()), (Device::Meta, &[2 * self.n, WIDTH][..]));
        assert!(self.group.all_reduce(&input, ReduceOp::Sum)?.wait()?.is_meta());
        Ok(())
    }
}
