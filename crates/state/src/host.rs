//! Making tensors in main memory, and borrowing their storage without a copy.

use std::ops::DerefMut;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use candle_core::{CpuStorage, DType, Device, Error, Result, Shape, Storage, StorageRef, Tensor};
use candle_core::{WithDType, bail};

/// A tensor of zeros whose pages become resident only when written. Candle's own `zeros` writes them all.
pub fn untouched(shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
    fn of<T: Pod + WithDType>(shape: Shape) -> Result<Tensor> {
        let count = shape.dims().iter().try_fold(1usize, |count, &side| count.checked_mul(side));
        match count.and_then(|count| bytemuck::try_zeroed_vec::<T>(count).ok()) {
            Some(values) => Tensor::from_vec(values, shape, &Device::Cpu),
            None => Err(Error::Msg(format!("out of memory for a {:?} tensor of shape {:?}", T::DTYPE, shape.dims()))),
        }
    }
    match dtype {
        DType::F32 => of::<f32>(shape.into()),
        DType::F16 => of::<half::f16>(shape.into()),
        DType::BF16 => of::<half::bf16>(shape.into()),
        DType::U8 => of::<u8>(shape.into()),
        other => bail!("no buffer is kept in {other:?}"),
    }
}

/// On any device. CUDA refuses an allocation of no bytes, so an empty tensor is in main memory.
pub fn zeros(shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Tensor> {
    let shape = shape.into();
    if device.is_cpu() || shape.dims().contains(&0) {
        untouched(shape, dtype)
    } else {
        Tensor::zeros(shape, dtype, device)
    }
}

macro_rules! viewed {
    ($storage:expr, $cast:ident) => {
        match $storage {
            CpuStorage::F32(values) => $cast(values),
            CpuStorage::F16(values) => $cast(values),
            CpuStorage::BF16(values) => $cast(values),
            CpuStorage::U8(values) => $cast(values),
            _ => unreachable!("buffers come from `untouched`"),
        }
    };
}

/// A read lock on the whole storage of a tensor in main memory.
pub struct Reader<'a>(StorageRef<'a>);

pub fn read(tensor: &Tensor) -> Reader<'_> {
    Reader(tensor.storage_and_layout().0)
}

impl Reader<'_> {
    pub fn slice<T: Pod>(&self) -> &[T] {
        let Storage::Cpu(storage) = &*self.0 else { unreachable!("only tensors in main memory are read in place") };
        viewed!(storage, cast_slice)
    }
}

/// A write lock on the whole storage of a tensor in main memory.
pub struct Writer<G>(G);

pub fn write(tensor: &Tensor) -> Writer<impl DerefMut<Target = Storage>> {
    // Candle's in-place operations take this same lock, but allocate on the way, and a decode step must not.
    let lock = StorageRef::rwlock(&tensor.storage_and_layout().0);
    Writer(lock.write())
}

impl<G: DerefMut<Target = Storage>> Writer<G> {
    pub fn slice<T: Pod>(&mut self) -> &mut [T] {
        let Storage::Cpu(storage) = &mut *self.0 else {
            unreachable!("only tensors in main memory are written in place")
        };
        viewed!(storage, cast_slice_mut)
    }
}
