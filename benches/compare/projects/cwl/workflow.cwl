cwlVersion: v1.2
class: Workflow
requirements: {ScatterFeatureRequirement: {}}
inputs: {samples: "File[]"}
outputs: {tops: {type: "File[]", outputSource: top/out}}
steps:
  sort:
    scatter: in
    in: {in: samples}
    out: [out]
    run:
      class: CommandLineTool
      baseCommand: [sort, -r]
      inputs: {in: {type: File, inputBinding: {}}}
      outputs: {out: stdout}
      stdout: $(inputs.in.nameroot).sorted
  top:
    scatter: in
    in: {in: sort/out}
    out: [out]
    run:
      class: CommandLineTool
      baseCommand: [head, -n, "3"]
      inputs: {in: {type: File, inputBinding: {}}}
      outputs: {out: stdout}
      stdout: $(inputs.in.nameroot).top
