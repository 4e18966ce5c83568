//! The handle to a machine, and how each call enters it: the lock, the call's cost and its faults.

use std::any::Any;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::codes::Status;
use super::state::State;
use crate::fault::Action;
use crate::fault::set::Operation;
use crate::machine::wiring::Wiring;
use crate::model::costs;
use crate::model::hazard::HazardKind;
use crate::{Call, Options, Part, Target};

#[derive(Clone)]
pub struct Driver(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    repaired: Condvar,
    client_state: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl std::fmt::Debug for Driver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Driver").finish_non_exhaustive()
    }
}

impl Driver {
    pub(crate) fn new(wiring: &Wiring, options: &Options) -> Self {
        Self(Arc::new(Shared {
            state: Mutex::new(State::new(wiring, options)),
            repaired: Condvar::new(),
            client_state: OnceLock::new(),
        }))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.state.lock();
        if let Some(then) = state.real_time {
            let real_time = Instant::now();
            state.now += (real_time - then).as_secs_f64();
            state.real_time = Some(real_time);
        }
        state
    }

    /// For a thread that keeps the machine running in real time, as a GPU does while its host is busy
    /// elsewhere. Each call moves the clock on, and says whether the machine still exists.
    pub(super) fn timekeeper(&self) -> impl FnMut() -> bool + Send + use<> {
        self.timekeeper_while(|_| true)
    }

    /// The same, for only as long as `is_needed` says.
    pub(super) fn timekeeper_while(
        &self,
        is_needed: fn(&mut State) -> bool,
    ) -> impl FnMut() -> bool + Send + use<> {
        let machine = Arc::downgrade(&self.0);
        let (mut last_tick, mut clock) = (Instant::now(), None);
        move || {
            let Some(machine) = machine.upgrade() else {
                return false;
            };
            let state = &mut *machine.state.lock();
            if !is_needed(state) {
                return false;
            }
            let tick = std::mem::replace(&mut last_tick, Instant::now())
                .elapsed()
                .as_secs_f64();
            // Several ranks may keep one machine's time, so each only keeps it from falling behind.
            state.now = state.now.max(clock.unwrap_or(state.now) + tick);
            clock = Some(state.now);
            for stream in &state.streams {
                state.scheduler.need(&stream.clock);
            }
            state.catch_up();
            true
        }
    }

    /// What a client would keep in a `static` on a real machine, where it has the process to
    /// itself. Every caller must ask for the same type.
    pub fn client_state<T: Any + Send + Sync + Default>(&self) -> &T {
        let state = self.0.client_state.get_or_init(|| Box::new(T::default()));
        state
            .downcast_ref()
            .expect("a machine has one kind of client")
    }

    /// How long ago queued work last finished.
    pub fn since_last_finish(&self) -> Duration {
        let state = self.lock();
        Duration::from_secs_f64((state.now - state.scheduler.last_finish()).max(0.0))
    }

    pub fn is_lenient(&self) -> bool {
        self.lock().lenient
    }

    pub fn calls_so_far(&self) -> u64 {
        self.lock().totals.calls
    }

    /// How many copies, launches, records and waits have been queued.
    pub fn operations_so_far(&self) -> u64 {
        self.lock().scheduler.queued()
    }

    pub fn launches_block(&self) -> bool {
        self.lock().launch_blocking
    }

    pub fn now(&self) -> Duration {
        Duration::try_from_secs_f64(self.lock().now).unwrap_or(Duration::MAX)
    }

    pub fn is_missing(&self, part: Part) -> bool {
        self.lock().faults.is_missing(part)
    }

    /// The value of `CUDA_VISIBLE_DEVICES` that the machine started under.
    pub fn visible_devices(&self) -> Option<String> {
        self.lock().mask.clone()
    }

    pub fn host_id(&self) -> String {
        self.lock().host_id.clone()
    }

    /// Whether it started under `CUDA_DEVICE_ORDER=PCI_BUS_ID`.
    pub fn was_asked_for_pci_order(&self) -> bool {
        self.lock().pci_bus_order
    }

    /// Whether its description lists GPUs of the same name by address, as a real driver does.
    pub fn has_equal_gpus_in_pci_order(&self) -> bool {
        let gpus = &self.lock().wiring.gpus;
        gpus.windows(2)
            .all(|pair| pair[0].name != pair[1].name || pair[0].pci <= pair[1].pci)
    }

    pub fn cpu_count(&self) -> u32 {
        self.lock().wiring.cpu_count
    }

    pub(crate) fn repair(&self) {
        let mut state = self.lock();
        state.faults.clear();
        state.repairs += 1;
        state.scheduler.unstick(|_| true);
        self.0.repaired.notify_all();
    }

    /// Starts any library's call: charges for it, and lets faults strike it. Unless `operation`
    /// names a GPU, the call counts as the current context's.
    pub(super) fn enter(
        &self,
        call: Call,
        cost: f64,
        operation: Operation,
    ) -> Status<MutexGuard<'_, State>> {
        let mut state = self.lock();
        let cost = cost * state.scales.of_call(call);
        state.count_call(cost);
        let from = operation.from.or_else(|| state.current_gpu().ok());
        let mut injected = state.actions_now(&Operation {
            targets: &[Target::Call(call), Target::AnyCall],
            from,
            ..operation
        });
        for action in &injected {
            match *action {
                Action::Fail(code) => return Err(code),
                Action::Poison(code) => {
                    state.hardware.poison = state.hardware.poison.or(Some(code))
                }
                Action::Delay(delay) => state.now += delay.as_secs_f64(),
                Action::Hang if call != Call::NcclCommInit => {
                    let repairs = state.repairs;
                    self.0
                        .repaired
                        .wait_while(&mut state, |state| state.repairs == repairs);
                }
                _ => {}
            }
        }
        std::mem::swap(&mut state.injected, &mut injected);
        Ok(state)
    }

    /// Starts a CUDA call that needs `cuInit` and a healthy process.
    pub(super) fn cuda_for(
        &self,
        call: Call,
        cost: f64,
        operation: Operation,
    ) -> Status<MutexGuard<'_, State>> {
        let mut state = self.enter(call, cost, operation)?;
        state.check_healthy()?;
        state.check_capture_mode(call)?;
        if call.may_wait_for_kernels() && state.has_half_launched_group() {
            let message = format!(
                "{} may deadlock: NCCL has launched only some ranks of a group",
                call.name()
            );
            state.report(HazardKind::Deadlock, 0..0, message);
        }
        Ok(state)
    }

    pub(super) fn cuda(&self, call: Call, cost: f64) -> Status<MutexGuard<'_, State>> {
        self.cuda_for(call, cost, Operation::default())
    }

    /// Starts a CUDA call that no fault strikes and that works after a sticky error.
    pub(super) fn bookkeeping(&self) -> Status<MutexGuard<'_, State>> {
        let mut state = self.lock();
        state.count_call(costs::LIGHT_CALL);
        state.check_initialized()?;
        Ok(state)
    }
}
