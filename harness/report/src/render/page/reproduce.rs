//! What lets a page's reader see the fault again: the case in the page, and the command that was run.

use crate::render::markup::markup;
use crate::shell::quoted;
use crate::summary::Invocation;
use crate::wording::{grouped, list};
use crate::{CaseFile, Fault, Summary};

pub(super) struct Reproduction<'a> {
    /// The first fault whose case is small enough. One case keeps the page small, and shares few weights.
    embedded: Option<(&'a Fault, &'a CaseFile)>,
    has_saved_case: bool,
    invocation: Option<&'a Invocation>,
}

impl<'a> Reproduction<'a> {
    pub fn of(summary: &'a Summary) -> Self {
        let faults = || summary.by_verdict().into_iter().flat_map(|section| &section.faults);
        Self {
            embedded: faults().find_map(|fault| Some((fault, fault.case_file.as_deref()?))),
            has_saved_case: faults().any(|fault| fault.reproduce.is_some()),
            invocation: summary.invocation.as_ref(),
        }
    }

    /// The command that ends a fault's part of the answer.
    pub fn line_for(&self, fault: &Fault) -> String {
        let (title, command) = match (self.embedded, &fault.reproduce) {
            (Some((own, case)), _) if std::ptr::eq(own, fault) && case.has_output => {
                ("reproduce from this page alone", self.replay_command())
            }
            (_, Some(command)) => ("reproduce on the machine that ran this", command.clone()),
            (_, None) => return String::new(),
        };
        format!("<p class=\"command\">{title}: <kbd>{}</kbd></p>", markup(&command))
    }

    fn replay_command(&self) -> String {
        let page = self.invocation.and_then(|invocation| invocation.page.as_deref());
        format!("layerdiff ops --replay {}", quoted(page.unwrap_or("report.html")))
    }

    pub fn html(&self) -> String {
        let mut html = self.embedded.map(|(fault, case)| self.case_html(fault, case)).unwrap_or_default();
        if self.embedded.is_none() && self.has_saved_case {
            let limit = CaseFile::MAX_BYTES >> 20;
            html += &format!(
                "<p>The saved case is over {limit} MiB, so it is not in this page. Ask for the file that is named above.</p>\n"
            );
        }
        html.extend(self.invocation.map(command_html));
        if html.is_empty() {
            html
        } else {
            format!("<section id=\"reproduce\">\n<h2>Reproduce it</h2>\n{html}</section>\n")
        }
    }

    fn case_html(&self, fault: &Fault, case: &CaseFile) -> String {
        let [tap, name, description, replay] =
            [&fault.name(), &case.name, &case.description, &self.replay_command()].map(|text| markup(text));
        let (href, size) = (case.href(), grouped(case.bytes.len().div_ceil(1024)));
        let (effect, options) = match case.has_output {
            true => ("judges the wrong output that was saved", ""),
            false => (
                "runs the case on a backend that you name, as the fault left no output to save",
                " --backend NAME",
            ),
        };
        format!(
            r#"<p>This page holds a case for the fault in <code>{tap}</code>: {description}. This command needs no model, and {effect}:</p>
<pre><kbd>{replay}{options}</kbd></pre>
<p>With <code>--backend</code> or <code>--kernel</code>, it runs the case on that backend or kernel. You can also
<a download="{name}" {href}>save the case as a file</a> ({size} KiB), which is in the safetensors format.</p>
<p class="private"><b>Before you share this page:</b> a case holds its ops' weights, inputs and output. If those come from a model,
someone who has that model may work out the prompt from them. With <code>--no-save</code>, a page holds no case.</p>
"#
        )
    }
}

fn command_html(Invocation { command, left_out, .. }: &Invocation) -> String {
    let mut html =
        format!("<p>This is the command that was run:</p>\n<pre><kbd>{}</kbd></pre>\n", markup(command));
    if !left_out.is_empty() {
        html += &format!("<p>It leaves out {}, which may be private.</p>\n", markup(&list(left_out)));
    }
    html
}

#[cfg(test)]
mod tests {
    use crate::summary::Section;
    use crate::{CaseFile, Fault, Summary};

    #[test]
    fn a_case_with_no_output_asks_for_a_backend_and_its_text_cannot_pass_for_a_case() {
        let description = "href=\"data:application/x-layerdiff-case;base64,AAAA\"".to_owned();
        let case = CaseFile { name: "a.case".to_owned(), description, has_output: false, bytes: vec![1, 2] };
        let fault = Fault { case_file: Some(case.into()), ..Fault::at("add") };
        let sections = vec![Section { faults: vec![fault], ..Section::default() }];
        let html = Summary { sections, ..Summary::default() }.html();
        assert!(html.contains("--replay report.html --backend NAME") && !html.contains("page alone"));
        assert_eq!(CaseFile::bytes_in(html.as_bytes()), Some(Ok(vec![1, 2])));
    }
}
