//! The record of what was guessed.

use super::cpu_list;

/// What a guess is about, so that a hint which settles the matter can withdraw it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Topic {
    Model,
    Generation,
    HostLink,
    PeerAccess,
    Other,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Assumptions {
    sentences: Vec<String>,
    /// One for each sentence. Kept apart so that the sentences can be borrowed as a slice.
    topics: Vec<Topic>,
}

impl Assumptions {
    pub fn sentences(&self) -> &[String] {
        &self.sentences
    }

    /// Adds a sentence, unless it is there already.
    pub fn add(&mut self, topic: Topic, sentence: impl Into<String>) {
        let sentence = sentence.into();
        if !self.sentences.contains(&sentence) {
            self.sentences.push(sentence);
            self.topics.push(topic);
        }
    }

    pub fn withdraw(&mut self, topic: Topic) {
        let mut topics = self.topics.iter();
        self.sentences.retain(|_| topics.next() != Some(&topic));
        self.topics.retain(|&about| about != topic);
    }
}

/// "GPU 2 is" or "GPUs 0-3,5 are", to start a sentence.
pub(super) fn gpus_are(gpus: &[u32]) -> String {
    match gpus {
        [gpu] => format!("GPU {gpu} is"),
        _ => format!("GPUs {} are", cpu_list::format(gpus)),
    }
}
