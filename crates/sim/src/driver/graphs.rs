//! Graphs that captures have built, their launches, and the objects that they keep alive.

use std::collections::HashMap;
use std::sync::Arc;

use super::codes::{INVALID_VALUE, Status};
use super::effects::Effect;
use super::entry::Driver;
use super::handles::Kind;
use super::recordings::{Executable, Node, Step, UserObject};
use super::state::State;
use crate::Call;
use crate::model::costs;
use crate::model::scheduler::{Mark, Work};

fn slot<T>(items: &mut [Option<T>], kind: Kind, handle: u64) -> Status<&mut Option<T>> {
    let slot = kind.index(handle).and_then(|index| items.get_mut(index));
    slot.filter(|slot| slot.is_some()).ok_or(INVALID_VALUE)
}

impl Driver {
    pub fn destroy_graph(&self, graph: u64) -> Status {
        slot(&mut self.bookkeeping()?.graphs, Kind::Graph, graph)?.take();
        Ok(())
    }

    pub fn instantiate_graph(&self, graph: u64) -> Status<u64> {
        let mut state = self.cuda(Call::GraphInstantiate, costs::ALLOCATION)?;
        let graph = slot(&mut state.graphs, Kind::Graph, graph)?
            .clone()
            .ok_or(INVALID_VALUE)?;
        let streams = graph
            .branch_gpus
            .iter()
            .map(|&gpu| state.add_graph_stream(gpu))
            .collect();
        state.executables.push(Some(Executable { graph, streams }));
        Ok(Kind::Executable.handle(state.executables.len() - 1))
    }

    /// Its launches still run, and its objects last until they are over.
    pub fn destroy_executable(&self, executable: u64) -> Status {
        let mut state = self.bookkeeping()?;
        // It is not documented whether a capture allows this, so it counts as the free that it is.
        state.check_capture_mode(Call::MemFree)?;
        let Executable { streams, .. } =
            slot(&mut state.executables, Kind::Executable, executable)?
                .take()
                .ok_or(INVALID_VALUE)?;
        for stream in streams {
            state.destroy_stream(stream);
        }
        Ok(())
    }

    /// Checks the handles. A modelled graph has nothing to upload.
    pub fn upload_graph(&self, executable: u64, stream: u64) -> Status {
        let mut state = self.bookkeeping()?;
        state.stream(stream)?;
        slot(&mut state.executables, Kind::Executable, executable).map(drop)
    }

    pub fn launch_graph(&self, executable: u64, stream: u64) -> Status {
        let mut state = self.cuda(Call::GraphLaunch, 0.0)?;
        let stream = state.stream_for_work(stream)?;
        state.check_not_captured(stream, "a graph's launch")?;
        let launched = slot(&mut state.executables, Kind::Executable, executable)?
            .take()
            .ok_or(INVALID_VALUE)?;
        let outcome = state.launch_branches(&launched, stream);
        state.executables[executable as u32 as usize] = Some(launched);
        self.keep_time_for_rank_kernels(&mut state);
        outcome
    }

    /// The caller starts with `references` of it.
    pub fn create_user_object(
        &self,
        destructor: Box<dyn FnOnce() + Send>,
        references: u32,
    ) -> Status<u64> {
        let mut state = self.bookkeeping()?;
        let object = Arc::new(UserObject {
            destructor: Some(destructor).into(),
            launches: Default::default(),
            released: state.released.clone(),
        });
        state.user_objects.push(Some((object, references)));
        Ok(Kind::UserObject.handle(state.user_objects.len() - 1))
    }

    pub fn release_user_object(&self, object: u64, references: u32) -> Status {
        self.bookkeeping()?.release_user_object(object, references)
    }

    /// The graph takes over `moved` of the caller's references, which may be none.
    pub fn retain_user_object(&self, graph: u64, object: u64, moved: u32) -> Status {
        let mut state = self.bookkeeping()?;
        let (shared, _) = slot(&mut state.user_objects, Kind::UserObject, object)?
            .clone()
            .ok_or(INVALID_VALUE)?;
        let graph = slot(&mut state.graphs, Kind::Graph, graph)?
            .as_mut()
            .ok_or(INVALID_VALUE)?;
        graph.objects.push(shared);
        state.release_user_object(object, moved)
    }
}

impl State {
    fn release_user_object(&mut self, object: u64, references: u32) -> Status {
        let slot = slot(&mut self.user_objects, Kind::UserObject, object)?;
        if let Some((_, held)) = slot {
            *held = held.checked_sub(references).ok_or(INVALID_VALUE)?;
        }
        slot.take_if(|(_, held)| *held == 0);
        Ok(())
    }

    fn launch_branches(&mut self, executable: &Executable, stream: usize) -> Status {
        let Executable { graph, streams } = executable;
        if self.real_time.is_none() {
            self.now += graph.launch_seconds() * self.scales.call_time;
        }
        self.make_room(stream)?;
        let start = self.mark(stream);
        self.follow_after(0.0, streams[0], &start);

        let mut records: HashMap<usize, Mark> = HashMap::new();
        let mut outcome = Ok(());
        for (index, Node { branch, step }) in graph.nodes.iter().enumerate() {
            let own = streams[*branch];
            match step {
                Step::Run(command) => outcome = outcome.and(self.run(own, command.clone())),
                Step::Record => _ = records.insert(index, self.mark(own)),
                Step::Wait { record } => self.follow(own, &records[record]),
                Step::RecordEvent(event) => outcome = outcome.and(self.record(*event, own)),
                Step::WaitForEvent(event) => match self.event(*event) {
                    Ok(event) => {
                        if let Some(mark) = event.mark.clone() {
                            self.follow(own, &mark);
                        }
                    }
                    Err(code) => outcome = outcome.and(Err(code)),
                },
            }
        }
        for object in &graph.objects {
            object.launches.lock().join(&self.streams[streams[0]].clock);
        }
        self.push(
            streams[0],
            Work::Attempt(Effect::Release(graph.objects.clone())),
        );
        let end = self.mark(streams[0]);
        self.follow_after(0.0, stream, &end);
        outcome
    }
}

#[cfg(test)]
mod tests {
    use crate::driver::CaptureMode;
    use crate::{Machine, Simulator};

    /// Every stream keeps a clock with an entry for every other, so memory is the square of this count.
    #[test]
    fn graphs_that_come_and_go_leave_no_streams_behind() {
        let simulator = Simulator::new(&Machine::preset("1xh100").unwrap());
        let driver = simulator.driver();
        driver.init().unwrap();
        driver
            .set_current_context(driver.retain_primary(0).unwrap())
            .unwrap();
        let (stream, buffer) = (
            driver.create_stream(false).unwrap(),
            driver.allocate(64).unwrap(),
        );
        for _ in 0..100 {
            driver.begin_capture(stream, CaptureMode::Global).unwrap();
            driver.fill(buffer, 64, [1; 4], stream).unwrap();
            let executable = driver
                .instantiate_graph(driver.end_capture(stream).unwrap())
                .unwrap();
            driver.launch_graph(executable, stream).unwrap();
            driver.destroy_executable(executable).unwrap();
            driver.synchronize(Some(stream)).unwrap();
        }
        assert_eq!(driver.lock().streams.len(), 2);
        assert_eq!(simulator.hazards(), []);
    }
}
