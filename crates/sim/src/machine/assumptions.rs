//! The record of what was guessed.

/// What a guess is about, so that a hint which settles the matter can withdraw it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Topic {
    Model,
    Generation,
    PeerAccess,
    Other,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Assumptions {
    sentences: Vec<String>,
    /// One for each sentence. Kept apart so that the sentences can be lent as a slice.
    topics: Vec<Topic>,
}

impl Assumptions {
    pub fn sentences(&self) -> &[String] {
        &self.sentences
    }

    /// Adds a sentence, unless it has been said already.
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
