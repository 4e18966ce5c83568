//! `ncclGroupStart` and `ncclGroupEnd`. A thread's calls between the two are kept, and are made at the outermost end.

use std::cell::RefCell;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use gpuferry::{Group, RawCall};

use crate::communicator::{Communicator, Handle, Rank};
use crate::export::{exports, without_panics};
use crate::failure::{Failure, IN_PROGRESS, Result};
use crate::forming::{Split, wait_for_all};
use crate::nvidia;

/// What each of some ranks is to do, in the order in which the ranks were first named.
type ByRank<T> = Vec<(Arc<Rank>, Vec<T>)>;

#[derive(Default)]
struct OpenGroup {
    depth: usize,
    forming: Vec<Arc<Communicator>>,
    /// Whether a communicator that does not block has begun to form.
    is_in_progress: bool,
    calls: ByRank<RawCall>,
    splits: ByRank<Split>,
    endings: Vec<Box<dyn FnOnce() -> Result>>,
    /// The first. As in NCCL, none of the calls is then made.
    failure: Option<Failure>,
    is_open_in_nvidias_library: bool,
}

thread_local! {
    /// It has no destructor, because programs also call NCCL from theirs, after a thread's locals are gone.
    static OPEN: RefCell<ManuallyDrop<Option<OpenGroup>>> = const { RefCell::new(ManuallyDrop::new(None)) };
}

/// Gives `item` to this thread's open group, or gives it back if there is none.
fn keep<T>(item: T, add: impl FnOnce(&mut OpenGroup, T)) -> Option<T> {
    OPEN.with_borrow_mut(|open| {
        let Some(open) = open.as_mut() else {
            return Some(item);
        };
        add(open, item);
        None
    })
}

fn add_to<T>(lists: &mut ByRank<T>, rank: &Arc<Rank>, item: T) {
    match (lists.iter_mut()).find(|(known, _)| Arc::ptr_eq(known, rank)) {
        Some((_, list)) => list.push(item),
        None => lists.push((rank.clone(), vec![item])),
    }
}

fn children_of(splits: &ByRank<Split>) -> impl Iterator<Item = &Arc<Communicator>> {
    let all = splits.iter().flat_map(|(_, splits)| splits);
    all.filter_map(|split| Some(&split.child.as_ref()?.0))
}

/// # Safety
/// As [`Group::run_raw`].
pub unsafe fn call(rank: &Arc<Rank>, call: RawCall) -> Result {
    match keep(call, |open, call| add_to(&mut open.calls, rank, call)) {
        // SAFETY: as the caller promises.
        Some(call) => Ok(unsafe { rank.lock()?.run_raw(&[call]) }?),
        None => Ok(()),
    }
}

pub fn split(split: Split) -> Result {
    let parent = split.parent.clone();
    keep(split, |open, split| {
        add_to(&mut open.splits, &parent, split)
    })
    .map_or(Ok(()), |split| split.run())
}

pub fn wait_until_formed(all: &[Arc<Communicator>]) -> Result {
    keep(all, |open, all| open.forming.extend_from_slice(all)).map_or(Ok(()), wait_for_all)
}

/// Whether this thread's open group is making that communicator, whose other ranks it may have yet to start.
pub fn forms(handle: Handle) -> bool {
    OPEN.with_borrow(|open| {
        let mut made =
            (open.iter()).flat_map(|open| open.forming.iter().chain(children_of(&open.splits)));
        made.any(|communicator| communicator.handle == handle)
    })
}

/// The result of a call that has left a communicator forming.
pub fn leave_in_progress() -> Result {
    keep((), |open, ()| open.is_in_progress = true)
        .map_or(Ok(()), |()| Failure::unless_success(IN_PROGRESS))
}

/// For what must come after the group's calls, or could wait for them.
pub fn finish(ending: impl FnOnce() -> Result + 'static) -> Result {
    keep(ending, |open, ending| open.endings.push(Box::new(ending)))
        .map_or(Ok(()), |ending| ending())
}

pub fn note_failure(failure: &Failure) {
    if failure.message.is_some() {
        keep(failure, |open, failure| {
            open.failure.get_or_insert_with(|| failure.clone());
        });
    }
}

/// To be called before a call is passed on, so that NVIDIA's library keeps it for the same group.
pub fn open_in_nvidias_library() -> Result {
    let mut is_first = false;
    keep((), |open, ()| {
        is_first = !std::mem::replace(&mut open.is_open_in_nvidias_library, true);
    });
    if !is_first {
        return Ok(());
    }
    let start = nvidia::function!(ncclGroupStart())?;
    // SAFETY: it takes no argument.
    Failure::unless_success(unsafe { start() })
}

/// Gives the group if this is its outermost end.
fn close() -> Result<Option<OpenGroup>> {
    OPEN.with_borrow_mut(|open| {
        let Some(group) = open.as_mut() else {
            return Err(Failure::usage(
                "this thread has no group open; call ncclGroupStart first",
            ));
        };
        group.depth -= 1;
        Ok(open.take_if(|group| group.depth == 0))
    })
}

fn make_calls(calls: &ByRank<RawCall>) -> Result {
    let groups = calls.iter().map(|(rank, _)| rank.lock());
    let mut groups = groups.collect::<Result<Vec<_>>>()?;
    let lists = groups.iter_mut().zip(calls);
    let mut lists = Vec::from_iter(lists.map(|(group, (_, calls))| (&mut **group, &calls[..])));
    // SAFETY: each call was vouched for when it was kept.
    Ok(unsafe { Group::run_raw_together(&mut lists) }?)
}

/// The parents may be ranks of each other, so each gets a thread.
fn make_splits(splits: &ByRank<Split>) -> Result {
    std::thread::scope(|threads| {
        let start = |(_, splits): &'_ (_, Vec<Split>)| splits.iter().try_for_each(Split::run);
        let running = Vec::from_iter(splits.iter().map(|each| threads.spawn(move || start(each))));
        let join = |thread: std::thread::ScopedJoinHandle<Result>| {
            (thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        running.into_iter().try_for_each(join)
    })
}

impl OpenGroup {
    /// Does all that is gpuferry's.
    fn run(self) -> Result {
        let outcome = without_panics(|| {
            wait_for_all(&self.forming)?;
            self.failure.map_or(Ok(()), Err)?;
            make_calls(&self.calls)?;
            make_splits(&self.splits)
        });
        if let Err(failure) = &outcome {
            children_of(&self.splits).for_each(|child| child.form(|| Err(failure.clone())));
        }
        let ended = Vec::from_iter(self.endings.into_iter().map(|ending| ending()));
        ended.into_iter().fold(outcome, Result::and)?;
        match self.is_in_progress {
            true => Failure::unless_success(IN_PROGRESS),
            false => Ok(()),
        }
    }
}

exports! {
    fn ncclGroupStart() {
        OPEN.with_borrow_mut(|open| open.get_or_insert_default().depth += 1);
        Ok(())
    }

    fn ncclGroupEnd() {
        let Some(group) = close()? else {
            return Ok(());
        };
        let (is_theirs_too, ours) = (group.is_open_in_nvidias_library, group.run());
        let theirs = match is_theirs_too {
            true => nvidia::forward!(ncclGroupEnd()),
            false => Ok(()),
        };
        match ours {
            Err(Failure { code: IN_PROGRESS, .. }) => theirs.and(ours),
            _ => ours.and(theirs),
        }
    }

    // It ends the group as `ncclGroupEnd` does, and makes none of its calls.
    fn ncclGroupSimulateEnd(info: *mut c_void) {
        let Some(mut group) = close()? else {
            return Ok(());
        };
        let is_theirs_too = group.is_open_in_nvidias_library;
        if !is_theirs_too || !group.calls.is_empty() {
            group.failure = Some(Failure::usage("gpuferry does not estimate a group's time; use ncclGroupEnd"));
        }
        let ours = group.run();
        match is_theirs_too {
            true => ours.and(nvidia::forward!(ncclGroupSimulateEnd(info: *mut c_void))),
            false => ours,
        }
    }
}
