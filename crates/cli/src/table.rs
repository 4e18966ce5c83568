//! Rows as text.

pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    rows.into_iter().fold(header.join("\t"), |text, row| text + "\n" + &row.join("\t"))
}
