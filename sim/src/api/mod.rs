//! The exported C interface. Each function checks its pointers and hands over to a [`Context`].
//!
//! One lock covers the whole driver, and is held while queued work runs. An error is explained on stderr and returned
//! as its code; a panic is caught and returned as `CUDA_ERROR_UNKNOWN`.
//!
//! # Safety
//!
//! Callers keep the contract of the CUDA driver API: a pointer is null or valid for what the function reads or writes
//! through it. Handles and device addresses need no such trust, because they are only ever looked up.

mod calls;
mod device;
mod launch;
mod memory;
mod module;
mod stream;
mod tensor_map;

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};

use crate::arch::Device;
use crate::config::Instruments;
use crate::driver::{Context, Handle};
use crate::error::{Code, Error, Result};

static DRIVER: Mutex<Driver> =
    Mutex::new(Driver { cards: Vec::new(), instruments: Instruments::NONE, last_explained: None });

thread_local! {
    /// The ordinal of the device whose primary context is current.
    static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

struct Driver {
    /// Empty until `cuInit` succeeds.
    cards: Vec<Card>,
    instruments: Instruments,
    /// A sticky fault is returned by every call, and printed for the first.
    last_explained: Option<Error>,
}

struct Card {
    device: Device,
    references: u32,
    context: Option<Context>,
}

impl Driver {
    fn card(&mut self, ordinal: i32) -> Result<&mut Card> {
        self.check_initialised()?;
        let card = usize::try_from(ordinal).ok().and_then(|ordinal| self.cards.get_mut(ordinal));
        card.ok_or_else(|| Code::InvalidDevice.because(format!("there is no device {ordinal}")))
    }

    fn check_initialised(&self) -> Result {
        if self.cards.is_empty() { Err(Code::NotInitialized.because("cuInit has not succeeded")) } else { Ok(()) }
    }

    /// The calling thread's context.
    fn current(&mut self) -> Result<&mut Context> {
        self.check_initialised()?;
        let context = CURRENT.get().and_then(|ordinal| self.cards[ordinal].context.as_mut());
        let context =
            context.ok_or_else(|| Code::InvalidContext.because("no live context is current on this thread"))?;
        context.healthy().map(|()| context)
    }

    /// The context that holds an object, current or not. Failing that the current one, which will refuse it.
    fn holder(&mut self, holds: impl Fn(&Context) -> bool) -> Result<&mut Context> {
        let Some(ordinal) = self.cards.iter().position(|card| card.context.as_ref().is_some_and(&holds)) else {
            return self.current();
        };
        let context = self.cards[ordinal].context.as_mut().expect("it holds the object");
        context.healthy().map(|()| context)
    }

    fn owner(&mut self, handle: Handle) -> Result<&mut Context> {
        self.holder(|context| handle != Handle::NULL_STREAM && context.owns(handle))
    }
}

/// Runs the body of the exported function `name`.
fn call(name: &str, body: impl FnOnce(&mut Driver) -> Result) -> Code {
    let run = AssertUnwindSafe(|| {
        let mut driver = DRIVER.lock().unwrap_or_else(PoisonError::into_inner);
        let Err(error) = calls::admit(name).and_then(|()| body(&mut driver)) else { return Code::Success };
        // These are answers to fair questions, and say all there is to say.
        let routine = matches!(error.code, Code::NoDevice | Code::NotReady);
        if !routine && driver.last_explained.as_ref() != Some(&error) {
            eprintln!("simgpu: {name}: {error}");
        }
        driver.last_explained.insert(error).code
    });
    catch_unwind(run).unwrap_or(Code::Unknown)
}

/// Where a function puts a result. It has the layout of a nullable pointer.
type Out<'a, T> = Option<&'a mut std::mem::MaybeUninit<T>>;

/// Checks `out` before computing what goes there.
fn put<T>(out: Out<T>, value: impl FnOnce() -> Result<T>) -> Result {
    out.ok_or_else(null_pointer)?.write(value()?);
    Ok(())
}

fn null_pointer() -> Error {
    Code::InvalidValue.because("a pointer is null")
}

fn unsupported<T>(what: String) -> Result<T> {
    Err(Code::NotSupported.because(format!("{what} is not implemented by the simulator")))
}

/// Exports functions whose bodies see the locked driver and return a [`Result`].
macro_rules! export {
    ($(fn $name:ident($driver:pat_param $(, $argument:ident: $type:ty)* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $crate::error::Code {
            $crate::api::call(stringify!($name), |$driver| $body)
        }
    )*};
}
use export;
