//! The exported data, and the conversions that MPICH's Fortran library needs. A handle is the same number in both languages.

use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering::Relaxed};

use super::{
    arguments::Address,
    constants::{ERR_ARG, F_STATUS_SIZE},
    statuses::Statuses,
};
use crate::{
    error::{Result, ensure},
    memory::Memory,
};

type Status = [AtomicI32; F_STATUS_SIZE as usize];

static WEIGHTS: [i32; 2] = [0; 2];
static ALL_HANDLES: i32 = 0;

#[unsafe(no_mangle)]
static MPI_UNWEIGHTED: &i32 = &WEIGHTS[0];
#[unsafe(no_mangle)]
static MPI_WEIGHTS_EMPTY: &i32 = &WEIGHTS[1];
#[unsafe(no_mangle)]
static MPI_T_PVAR_ALL_HANDLES: &i32 = &ALL_HANDLES;

// The Fortran library sets these when it starts.
#[unsafe(no_mangle)]
static MPI_F_STATUS_IGNORE: AtomicPtr<i32> = AtomicPtr::new(std::ptr::null_mut());
#[unsafe(no_mangle)]
static MPI_F_STATUSES_IGNORE: AtomicPtr<i32> = AtomicPtr::new(std::ptr::null_mut());
#[unsafe(no_mangle)]
static MPIR_fortran_true: AtomicI32 = AtomicI32::new(1);
#[unsafe(no_mangle)]
static MPIR_fortran_false: AtomicI32 = AtomicI32::new(0);

// The module `mpi_f08` knows these by their addresses.
#[unsafe(no_mangle)]
static MPIR_F08_MPI_STATUS_IGNORE_OBJ: Status = [const { AtomicI32::new(0) }; _];
#[unsafe(no_mangle)]
static MPIR_F08_MPI_STATUSES_IGNORE_OBJ: Status = [const { AtomicI32::new(0) }; _];
#[unsafe(no_mangle)]
static MPI_F08_STATUS_IGNORE: AtomicPtr<Status> =
    AtomicPtr::new((&raw const MPIR_F08_MPI_STATUS_IGNORE_OBJ).cast_mut());
#[unsafe(no_mangle)]
static MPI_F08_STATUSES_IGNORE: AtomicPtr<Status> =
    AtomicPtr::new((&raw const MPIR_F08_MPI_STATUSES_IGNORE_OBJ).cast_mut());

pub fn unweighted() -> *mut i32 {
    (&raw const WEIGHTS[0]).cast_mut()
}

pub fn same(handle: i32) -> i32 {
    handle
}

pub fn file_c2f(file: i32) -> i32 {
    file
}

pub fn file_f2c(file: i32) -> i64 {
    file.into()
}

pub fn copy_status(from: Address, to: Address) -> Result<()> {
    // SAFETY: both are the program's statuses, which have one layout in every language.
    let [from, to] = [from, to].map(|address| unsafe { Statuses::new(address.pointer()) });
    to.fields()?;
    for (field, value) in (0..).zip(from.fields()?) {
        to.set_field(field, value);
    }
    Ok(())
}

pub fn abi_get_fortran_booleans(size: i32, truth: Address, falsehood: Address) -> Result<bool> {
    ensure!(matches!(size, 1 | 2 | 4 | 8 | 16), ERR_ARG, "no LOGICAL has {size} bytes");
    for (address, value) in [(truth, &MPIR_fortran_true), (falsehood, &MPIR_fortran_false)] {
        Memory::bytes_at(address, size.into())?
            .fill_from(&i128::from(value.load(Relaxed)).to_le_bytes()[..size as usize])?;
    }
    Ok(true)
}
