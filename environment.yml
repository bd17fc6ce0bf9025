# conda env create -f environment.yml
name: hpcrl
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - -c constraints.txt
      # To use your site's MPI, drop `mpich` here and load its module.
      - -e .[mpich,atari,tune,plot,video]
