//! Making communicators. Each forms on a thread of its own, so one thread can start several ranks, and another can abort them.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use gpuferry::nccl::{Library, choose_library};
use gpuferry::{Group, Runner, Ticket};

use crate::communicator::{Communicator, Handle, Rank, Server};
use crate::config::{Config, ConfigStart};
use crate::export::{exports, exports_of_a_communicator, place};
use crate::failure::{Failure, IN_PROGRESS, Result, SUCCESS, SYSTEM_ERROR};
use crate::{cuda, grouping, nvidia, settings};

const NO_COLOR: c_int = -1;

/// An `ncclUniqueId`. Ours is a ticket, with zeros after it.
#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

/// A rank, the size of its communicator, and its GPU.
type Position = (usize, usize, usize);

pub fn count_of(what: &str, number: c_int) -> Result<usize> {
    let refusal = |_| Failure::argument(format!("{what} is {number}; give 0 or more"));
    number.try_into().map_err(refusal)
}

pub fn spawn(work: impl FnOnce() + Send + 'static) -> Result {
    let builder = std::thread::Builder::new().name("gpuferry".into());
    builder.spawn(work).map(drop).map_err(|error| {
        let message = format!("cannot start a thread ({error}); raise the limit on threads");
        Failure::new(SYSTEM_ERROR, message)
    })
}

fn serve(group: Group, reason: &str) -> Server {
    if group.rank() == 0 {
        let blocking = group.check_runner(Runner::Kernels).err();
        let blocking = blocking.map(|why| format!(". Its calls block, because {why}"));
        let (size, blocking) = (group.size(), blocking.unwrap_or_default());
        tracing::info!("gpuferry serves a communicator of size {size}: {reason}{blocking}");
    }
    Server::Gpuferry(Rank::new(group))
}

fn hand_over(id: UniqueId, (rank, size, _): Position, config: Option<Config>) -> Result<Server> {
    let (rank, size, mut handle) = (rank as c_int, size as c_int, Handle::NULL);
    nvidia::note_handover();
    let plain = nvidia::function!(ncclCommInitRank(*mut Handle, c_int, UniqueId, c_int))?;
    // SAFETY: the handle and the configuration outlive the call.
    let code = unsafe {
        match config {
            None => plain(&mut handle, size, id, rank),
            Some(config) => {
                let configured = nvidia::function!(
                    ncclCommInitRankConfig(*mut Handle, c_int, UniqueId, c_int, *const ConfigStart)
                )?;
                configured(&mut handle, size, id, rank, config.as_ptr())
            }
        }
    };
    Failure::unless_success(if code == IN_PROGRESS { SUCCESS } else { code })?;
    Ok(Server::Nvidia(handle))
}

fn form(ticket: &Ticket, position: Position, config: Option<Config>) -> Result<Server> {
    let ((rank, size, gpu), ferry) = (position, settings::new_ferry()?);
    let (library, reason) = choose_library(&ferry, ticket, position, settings::handover()?)?;
    cuda::set_gpu(gpu)?;
    match library {
        Library::Gpuferry(ticket) => {
            let mut group = ferry.join_group(&ticket, rank, size, gpu)?;
            group.set_queued(true)?;
            Ok(serve(group, &reason))
        }
        Library::Nvidia(id) => {
            if rank == 0 {
                tracing::info!("NVIDIA's NCCL serves a communicator of size {size}: {reason}");
            }
            hand_over(UniqueId(id), position, config)
        }
    }
}

fn start(ticket: Ticket, position: Position, config: Option<Config>) -> Arc<Communicator> {
    settings::start_logging();
    let communicator = Communicator::register();
    let forming = communicator.clone();
    if let Err(failure) = spawn(move || forming.form(|| form(&ticket, position, config))) {
        communicator.form(|| Err(failure));
    }
    communicator
}

/// Waits until all have formed. The first failure cancels the others, which may be waiting for that very rank.
pub fn wait_for_all(all: &[Arc<Communicator>]) -> Result {
    let mut outcome = Ok(());
    loop {
        let are_over = all.iter().all(|each| each.formed.get().is_some());
        let failure = all
            .iter()
            .find_map(|each| each.formed.get()?.as_ref().err());
        if let Some(failure) = failure.filter(|_| outcome.is_ok()) {
            all.iter().for_each(|each| each.canceller.cancel());
            outcome = Err(failure.clone());
        }
        if are_over {
            return outcome;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Gives the caller the handles at once. If the wait for them is not left to a group's end, a failure takes them back.
fn conclude(all: &[Arc<Communicator>], out: *mut Handle) -> Result {
    // SAFETY: the functions below have checked that the caller has given a place for each.
    let write = |index, handle| unsafe { out.add(index).write(handle) };
    (all.iter().enumerate()).for_each(|(index, each)| write(index, each.handle));
    grouping::wait_until_formed(all).inspect_err(|_| {
        for (index, each) in all.iter().enumerate() {
            write(index, Handle::NULL);
            each.unregister();
        }
    })
}

/// # Safety
/// As `ncclCommInitRankConfig`.
unsafe fn init_rank(
    out: *mut Handle,
    (rank, size): (c_int, c_int),
    id: &UniqueId,
    config: *const ConfigStart,
) -> Result {
    // SAFETY: as the caller promises.
    let config = unsafe {
        *place(out)? = Handle::NULL;
        Config::read(config)?
    };
    let (rank, size) = (count_of("the rank", rank)?, count_of("the size", size)?);
    if rank >= size {
        return Err(Failure::argument(format!(
            "there is no rank {rank} in a communicator of size {size}; ranks count from 0"
        )));
    }
    let ticket = Ticket::from_bytes(&id.0[..Ticket::BYTES]).map_err(|_| {
        Failure::argument(
            "the id is not from this release of gpuferry's ncclGetUniqueId; pass all of its bytes on, and start every process under `gpuferry nccl`",
        )
    })?;
    let blocks = config.as_ref().is_none_or(|config| config.blocks);
    let gpu = cuda::current_gpu()?.unwrap_or(0);
    let communicator = start(ticket, (rank, size, gpu), config);
    if blocks {
        return conclude(&[communicator], out);
    }
    // SAFETY: the place has been checked.
    unsafe { out.write(communicator.handle) };
    grouping::leave_in_progress()
}

/// One rank's part of an `ncclCommSplit`.
pub struct Split {
    pub parent: Arc<Rank>,
    /// With its color and its key.
    pub child: Option<(Arc<Communicator>, usize, i64)>,
}

impl Split {
    /// It blocks until every rank of the parent has come.
    pub fn run(&self) -> Result {
        let mut parent = self.parent.lock();
        let parent = parent.as_deref_mut().map_err(|failure| failure.clone());
        let Some((child, color, key)) = &self.child else {
            return Ok(parent?.split(None, 0).map(drop)?);
        };
        child.form(|| {
            let made = parent?.split_onto(&settings::new_ferry()?, Some(*color), *key)?;
            let mut group = made.expect("a rank with a color joins a group");
            group.set_queued(true)?;
            Ok(serve(group, "it is split from one that gpuferry serves"))
        });
        child.server().map(drop)
    }
}

exports! {
    fn ncclGetUniqueId(out: *mut UniqueId) {
        settings::start_logging();
        let out = place(out)?;
        *out = UniqueId([0; 128]);
        out.0[..Ticket::BYTES].copy_from_slice(&Ticket::new()?.to_bytes());
        Ok(())
    }

    fn ncclCommInitRank(out: *mut Handle, size: c_int, id: UniqueId, rank: c_int) {
        init_rank(out, (rank, size), &id, std::ptr::null())
    }

    fn ncclCommInitRankConfig(out: *mut Handle, size: c_int, id: UniqueId, rank: c_int, config: *const ConfigStart) {
        init_rank(out, (rank, size), &id, config)
    }

    // Every rank is given the same ids, and the first is enough to meet with.
    fn ncclCommInitRankScalable(out: *mut Handle, size: c_int, rank: c_int, id_count: c_int, ids: *const UniqueId, config: *const ConfigStart) {
        let first = ids.as_ref().filter(|_| id_count > 0);
        init_rank(out, (rank, size), first.ok_or_else(|| Failure::argument("there is no id; give at least one"))?, config)
    }

    fn ncclCommInitAll(out: *mut Handle, count: c_int, devices: *const c_int) {
        place(out)?;
        let (size, ferry) = (count_of("the number of devices", count)?, settings::new_ferry()?);
        let gpu_of = |rank| {
            let gpu = if devices.is_null() { rank } else { count_of("a device", *devices.add(rank))? };
            Ok(ferry.topology().gpu(gpu)?.ordinal())
        };
        let gpus = (0..size).map(gpu_of).collect::<Result<Vec<_>>>()?;
        if gpus.is_empty() {
            return Err(Failure::argument("there is no device; give at least one"));
        }
        let ticket = Ticket::new()?;
        let start = |rank| start(ticket.clone(), (rank, size, gpus[rank]), None);
        conclude(&Vec::from_iter((0..size).map(start)), out)
    }
}

exports_of_a_communicator! {
    fn ncclCommSplit(comm: Handle, color: c_int, key: c_int, out: *mut Handle, config: *const ConfigStart) with comm => parent, {
        *place(out)? = Handle::NULL;
        Config::read(config)?;
        let color = (color != NO_COLOR).then(|| count_of("the color", color)).transpose()?;
        let child = color.map(|color| (Communicator::register(), color, key.into()));
        let made = child.as_ref().map(|(communicator, ..)| communicator.clone());
        let outcome = grouping::split(Split { parent: parent.clone(), child });
        outcome.inspect_err(|_| made.iter().for_each(|failed| failed.unregister()))?;
        *out = made.map_or(Handle::NULL, |made| made.handle);
        Ok(())
    }
}
