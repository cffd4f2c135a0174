cwlVersion: v1.2
class: CommandLineTool
$namespaces:
  cwltool: http://commonwl.org/cwltool#
requirements:
  cwltool:MPIRequirement:
    processes: $(inputs.parts.length)
baseCommand: [mpi-join, joined]
inputs:
  parts:
    type: File[]
    inputBinding: {position: 1}
outputs:
  joined:
    type: File
    outputBinding: {glob: joined}
